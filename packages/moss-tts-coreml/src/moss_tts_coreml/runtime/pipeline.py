"""The runtime's public face."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Unpack

import numpy as np

from bundle_spec import BundleError, ComputeUnitsChoice
from coreml_model_kit.runtime import (
    Chunk as Chunk,
    Recorder,
    Report as Report,
    Speech as Speech,
    SpeechError,
)
from mlprogram import Engine, InputError
from mlprogram.types import Array, StrPath
from moss_tts_coreml import contract
from moss_tts_coreml.runtime.bundle import choose_units, open_bundle, read_sizes
from moss_tts_coreml.runtime.calls import Run, decoder_inputs
from moss_tts_coreml.runtime.generation import Options, Settings, generate
from moss_tts_coreml.runtime.prompt import Prompter
from moss_tts_coreml.runtime.text import Script, pause_after
from moss_tts_coreml.runtime.voice import check_voice, read_voice

_CARRIED_FRAMES = 125  # ten seconds of the first part set the voice of the others


class Pipeline:
    """Speaks text, in a voice of the model's choosing or in that of a reference recording.

    `compute_unit` is the published model card's spelling of `compute_units`, such as "CPU_ONLY".
    Each request has its own state, so streams may be interleaved, but only on one thread.
    """

    def __init__(
        self,
        bundle: StrPath,
        *,
        engine: Engine = "auto",
        compute_units: ComputeUnitsChoice = None,
        compute_unit: contract.ComputeUnitName | None = None,
    ) -> None:
        self._session = open_bundle(bundle, engine, choose_units(compute_units, compute_unit))
        self._sizes = read_sizes(self._session)
        self._prompter = self._session.read(
            contract.TOKENIZER, lambda path: Prompter(path, self._sizes)
        )
        for graph in (contract.CODEC_DECODER, contract.LOCAL_DECODER, contract.GLOBAL_DECODER):
            self.engine = self._session.model(graph).engine
        self.sample_rate, self.channels = self._sizes.sample_rate, self._sizes.channels

        self._free_rows = self._sizes.context_length - self._prompter.overhead
        if self._free_rows < 2:
            raise BundleError(
                f"{self._session.file(contract.CONFIG)}#/context_length: "
                f"{self._sizes.context_length} rows do not even hold a prompt."
            )
        # A reference may take half of the rows that the text leaves. Speech needs the other half.
        self._max_reference_frames = max((self._free_rows - Settings.part_tokens) // 2, 1)
        self._first_code_at: float | None = None  # of the latest request, for `benchmark`

    def synthesize(
        self,
        text: str,
        *,
        reference: StrPath | Array | None = None,
        seed: int = 0,
        **options: Unpack[Options],
    ) -> Speech:
        """All of `stream`, joined: `audio, codes, report = pipeline.synthesize(text)`."""
        recorder = Recorder(engine=self.engine, seed=seed, sample_rate=self.sample_rate)
        return recorder.collect(self.stream(text, reference=reference, seed=seed, **options))

    def stream(
        self,
        text: str,
        *,
        reference: StrPath | Array | None = None,
        seed: int = 0,
        **options: Unpack[Options],
    ) -> Iterator[Chunk]:
        """Each frame of audio as it is made. `reference` is what `encode_reference` takes or gives.

        It ends only when the model has finished. Running out of room raises `LimitError`.
        """
        settings, self._first_code_at = Settings(seed=seed, **options), None
        script = Script(
            text,
            lambda part: len(self._prompter.encode(part)) <= settings.part_tokens,
            normalize=settings.normalize,
        )
        voice = None
        if isinstance(reference, np.ndarray):
            voice = check_voice(reference, self._sizes, self._max_reference_frames, "reference")
        elif reference is not None:
            voice = self.encode_reference(reference)
        texts = [*script.utterances(script.parts[0]), *script.parts[1:]]
        carried = self._carried_frames if len(texts) > 1 else 0
        # A part that is over the budget is one long number, which is cut once it is spelled.
        longest = min(max(len(self._prompter.encode(each)) for each in texts), settings.part_tokens)
        self._require_room(longest, carried if voice is None else len(voice))
        return self._speak(script, voice, settings)

    def encode_reference(self, path: StrPath) -> Array:
        """A recording's codes, int32 [frames, codebooks], or those in a `.npy` file.

        Keep them, with `numpy.save`, to use the voice again without encoding it.
        """
        return read_voice(self._session, self._sizes, Path(path), self._max_reference_frames)

    @property
    def _carried_frames(self) -> int:
        return min(_CARRIED_FRAMES, self._max_reference_frames)

    def _require_room(self, tokens: int, voice_frames: int) -> None:
        if tokens + voice_frames >= self._free_rows:
            raise InputError(
                f"A part of {tokens} tokens leaves no room for speech in a context of "
                f"{self._sizes.context_length} rows. Lower --part-tokens."
            )

    def _speak(self, script: Script, voice: Array | None, settings: Settings) -> Iterator[Chunk]:
        sizes, count = self._sizes, len(script.parts)
        silence = np.zeros((sizes.samples_per_frame, sizes.channels), np.float32)
        no_codes = np.zeros((0, sizes.codebooks), np.int32)
        for index, part in enumerate(script.parts):
            chunk, texts = partial(Chunk, part=index, parts=count), script.utterances(part)
            for number, text in enumerate(texts, 1):
                spoken: list[Array] = []
                try:
                    for audio, codes in self._utter(text, voice, settings):
                        is_first = not spoken
                        spoken.append(codes.copy())
                        yield chunk(audio=audio, codes=codes[None], text=text if is_first else "")
                except SpeechError as error:
                    if count > 1:
                        error.args = (f"Part {index + 1} of {count}, {text[:40]!r}: {error}",)
                    raise
                if voice is None:
                    voice = np.stack(spoken[: self._carried_frames])

                pause = pause_after(text) if index + 1 < count or number < len(texts) else 0
                for _ in range(round(pause * sizes.sample_rate / sizes.samples_per_frame)):
                    yield chunk(audio=silence.copy(), codes=no_codes)

    def _utter(
        self, text: str, voice: Array | None, settings: Settings
    ) -> Iterator[tuple[Array, Array]]:
        """Each frame's audio [samples, channels] and codes [codebooks]."""
        self._require_room(len(self._prompter.encode(text)), 0 if voice is None else len(voice))
        decode = Run(self._session.model(contract.CODEC_DECODER))
        prompt = self._prompter.rows(text, voice)
        frames = generate(self._session, self._sizes, prompt, settings, self._note_code)
        for frame, codes in enumerate(frames):
            yield decode(decoder_inputs(codes, frame), contract.AUDIO).T.copy(), codes

    def _note_code(self) -> None:
        self._first_code_at = self._first_code_at or time.perf_counter()
