"""The runtime's public face."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Unpack

import numpy as np

from bundle_spec.session import ComputeUnitsChoice
from coreml_model_kit.runtime.speech import Chunk, Recorder, Speech, SpeechError
from coreml_model_kit.sources import Location
from mlprogram import Engine, InputError
from mlprogram.arrays import Array
from moss_tts_coreml import contract
from moss_tts_coreml.runtime.calls import Run, decoder_inputs
from moss_tts_coreml.runtime.generation import Options, Settings, generate
from moss_tts_coreml.runtime.layout import choose_units, open_bundle, read_sizes
from moss_tts_coreml.runtime.prompt import Prompter
from moss_tts_coreml.runtime.text import pause_after, split_into_parts
from moss_tts_coreml.runtime.voice import check_voice, read_voice

_CARRIED_FRAMES = 125  # ten seconds of the first part set the voice of the others


class Pipeline:
    """Speaks text, in a voice of the model's choosing or in that of a reference recording.

    `compute_unit` is the published model card's spelling of `compute_units`, such as "CPU_ONLY".
    Each request has its own state, so streams may be interleaved, but only on one thread.
    """

    def __init__(
        self,
        bundle: Location,
        *,
        engine: Engine = "auto",
        compute_units: ComputeUnitsChoice = None,
        compute_unit: contract.ComputeUnitName | None = None,
    ) -> None:
        self._session = open_bundle(bundle, engine, choose_units(compute_units, compute_unit))
        self._sizes = read_sizes(self._session)
        self._prompter = Prompter(self._session.file(contract.TOKENIZER), self._sizes)
        for graph in (contract.CODEC_DECODER, contract.LOCAL_DECODER, contract.GLOBAL_DECODER):
            self.engine = self._session.model(graph).engine
        self.sample_rate, self.channels = self._sizes.sample_rate, self._sizes.channels

        self._free_rows = self._sizes.context_length - self._prompter.overhead
        # A reference may take half of the rows that the text leaves. Speech needs the other half.
        self._max_reference_frames = max((self._free_rows - Settings.part_tokens) // 2, 1)
        self._first_code_at: float | None = None  # of the latest request, for `benchmark`

    def synthesize(
        self,
        text: str,
        *,
        reference: Location | Array | None = None,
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
        reference: Location | Array | None = None,
        seed: int = 0,
        **options: Unpack[Options],
    ) -> Iterator[Chunk]:
        """Each frame of audio as it is made. `reference` is what `encode_reference` takes or gives.

        It ends only when the model has finished. Running out of room raises `LimitError`.
        """
        settings, self._first_code_at = Settings(seed=seed, **options), None
        parts = split_into_parts(
            text, lambda part: len(self._prompter.encode(part)) <= settings.part_tokens
        )
        voice = None
        if isinstance(reference, np.ndarray):
            voice = check_voice(reference, self._sizes, self._max_reference_frames, "reference")
        elif reference is not None:
            voice = self.encode_reference(reference)
        longest = max(len(self._prompter.encode(part)) for part in parts)
        carried = self._carried_frames if len(parts) > 1 else 0
        if longest + (carried if voice is None else len(voice)) >= self._free_rows:
            raise InputError(
                f"A part of {longest} tokens leaves no room for speech in a context of "
                f"{self._sizes.context_length} rows. Lower --part-tokens."
            )
        return self._speak(parts, voice, settings)

    def encode_reference(self, path: Location) -> Array:
        """A recording's codes, int32 [frames, codebooks], or those in a `.npy` file.

        Keep them, with `numpy.save`, to use the voice again without encoding it.
        """
        return read_voice(self._session, self._sizes, Path(path), self._max_reference_frames)

    @property
    def _carried_frames(self) -> int:
        return min(_CARRIED_FRAMES, self._max_reference_frames)

    def _speak(self, parts: list[str], voice: Array | None, settings: Settings) -> Iterator[Chunk]:
        sizes, count = self._sizes, len(parts)
        for index, part in enumerate(parts):
            decode, spoken = Run(self._session.model(contract.CODEC_DECODER)), []
            prompt = self._prompter.rows(part, voice)
            try:
                frames = generate(self._session, sizes, prompt, settings, self._note_code)
                for frame, codes in enumerate(frames):
                    audio = decode(decoder_inputs(codes, frame), contract.AUDIO).T.copy()
                    spoken.append(codes.copy())
                    yield Chunk(audio=audio, codes=codes[None], part=index, parts=count)
            except SpeechError as error:
                if count > 1:
                    error.args = (f"Part {index + 1} of {count}, {part[:40]!r}: {error}",)
                raise
            if voice is None:
                voice = np.stack(spoken[: self._carried_frames])

            pause = pause_after(part) if index + 1 < count else 0
            for _ in range(round(pause * sizes.sample_rate / sizes.samples_per_frame)):
                no_codes = np.zeros((0, sizes.codebooks), np.int32)
                yield Chunk(audio=np.zeros_like(audio), codes=no_codes, part=index, parts=count)

    def _note_code(self) -> None:
        self._first_code_at = self._first_code_at or time.perf_counter()
