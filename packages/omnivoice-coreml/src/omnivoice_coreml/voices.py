"""Adds voices to a bundle, from recordings or from descriptions, and takes them out."""

import logging
import re
import shlex
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import bundle_spec
from bundle_spec import ComputeUnitsChoice, Draft
from bundle_spec.paths import user_path
from bundle_spec.progress import tracked
from bundle_spec.spec import PRIVATE, indexed_names, read_manifest
from bundle_spec.strict_json import read_json
from coreml_model_kit.jobs import require_extra
from coreml_model_kit.runtime import read_audio, warn_if_cut_off
from mlprogram import Engine, InputError
from mlprogram.types import Array, StrPath
from omnivoice_coreml import contract
from omnivoice_coreml.runtime import silence
from omnivoice_coreml.runtime.bundle import Settings, open_bundle
from omnivoice_coreml.runtime.finishing import NORMAL_RMS
from omnivoice_coreml.runtime.parts import Planner
from omnivoice_coreml.runtime.pipeline import Pipeline
from omnivoice_coreml.runtime.prompt import Prompter, Style, clean_text, with_final_stop
from omnivoice_coreml.runtime.style import resolve_language, suggest
from omnivoice_coreml.runtime.voices import (
    Voice,
    all_voices,
    find_voice,
    match_name,
    private_voices,
)
from omnivoice_coreml.upstream import CHECKPOINT

DESIGN_TEXT = "The morning train crossed the river just as the town began to wake."
DESIGN_STEPS = 32

_LONGEST_RECORDING = 60  # seconds, pauses included
_PAUSE_BLOCKS, _LEAD_BLOCKS, _TRAIL_BLOCKS = 20, 10, 20

_log = logging.getLogger(__name__)


class Voices:
    """The voices of the bundle in a folder. A voice is replaced only when that is asked for.

    One that is made from a person's recording or text is kept out of the manifest, and so out of
    every upload, until they publish it.
    """

    def __init__(
        self, bundle: StrPath, *, engine: Engine = "auto", compute_units: ComputeUnitsChoice = None
    ) -> None:
        self._path = user_path(bundle)
        self._manifest = read_manifest(self._path)
        self._pipeline = Pipeline(self._path, engine=engine, compute_units=compute_units)
        self._settings = Settings.read(self._path)
        self._prompter = Prompter(self._path / contract.TOKENIZER, self._settings.special_tokens)

    def add_recording(
        self,
        name: str,
        recording: Path,
        transcript: str,
        *,
        source: Mapping[str, str],
        checkpoint: StrPath | None = None,
        replace: bool = False,
        publish: bool = False,
    ) -> Voice:
        """The bundle has no encoder, so this runs the checkpoint's in torch."""
        require_extra(contract.NAME, "verify")
        name, text = self._free_name(name, replace), with_final_stop(clean_text(transcript))
        rate, hop = self._settings.sample_rate, self._settings.samples_per_frame
        audio = read_audio(recording, rate=rate, channels=1, max_seconds=_LONGEST_RECORDING)[:, 0]
        speech, rms = prepare_recording(audio, rate, hop)
        if len(speech) < rate / 2:
            raise InputError(f"{recording}: expected 3 to 10 s of speech, found under half of one.")
        self._require_room(name, text, len(speech) // hop)
        warn_if_cut_off(recording, audio[:, None], rate)

        from omnivoice_coreml.reference.codec import Codec

        with CHECKPOINT.reopen(self._manifest, checkpoint) as upstream:
            codes = Codec(upstream.folder).encode(speech)
        seconds = [0, round(len(audio) / rate, 2)]
        origin = {"kind": "recording", "file": recording.name, "clip_seconds": seconds, **source}
        return self._store(name, text, rms, codes, origin, replace=replace, publish=publish)

    def add_design(
        self,
        name: str,
        instruct: str,
        *,
        text: str | None = None,
        language: str | None = None,
        seed: int = 0,
        replace: bool = False,
        publish: bool = False,
    ) -> Voice:
        """One take by a speaker who fits `instruct`. Its codes are the voice, so no torch runs."""
        name, language = self._free_name(name, replace), resolve_language(language)
        if text is None:
            publish = True  # it has no text or recording of the user's
            if language not in (None, "en"):
                raise InputError(f"--language {language}: give a --text of about 4 s in it too.")
            text, language = DESIGN_TEXT, "en"
        text = with_final_stop(clean_text(text))
        self._require_room(name, text, self._pipeline.estimate_frames(text))
        _log.info("Designing %s", name)
        speech = self._pipeline.synthesize(
            text, instruct=instruct, language=language, quality=DESIGN_STEPS, seed=seed
        )
        origin = {
            "kind": "designed",
            "instruct": instruct,
            "language": language,
            "text": text,
            "steps": DESIGN_STEPS,
            "seed": seed,
            "license": "Made by OmniVoice, whose weights are licensed under CC-BY-NC-4.0.",
        }
        # NORMAL_RMS means no gain: these codes were not amplified, as a quiet recording is.
        return self._store(
            name, text, NORMAL_RMS, speech.codes.T, origin, replace=replace, publish=publish
        )

    def add_defaults(
        self,
        *,
        text: str | None = None,
        language: str | None = None,
        replace: bool = False,
        publish: bool = False,
    ) -> list[Voice]:
        design = partial(
            self.add_design, text=text, language=language, replace=replace, publish=publish
        )
        added = []
        for name, (instruct, seed) in tracked(contract.DEFAULT_VOICES.items(), "Designing voices"):
            if name in self._pipeline.voices and not replace:
                _log.info("Keeping the bundle's %s", name)
            else:
                added.append(design(name, instruct, seed=seed))
        return added

    def remove(self, name: str) -> None:
        with self._editing() as draft:
            draft.remove(self._file_of(name))

    def set_published(self, name: str, publish: bool) -> None:
        with self._editing() as draft:
            relative = self._file_of(name)
            voice = find_voice(self._path, self._path / relative, self._settings)
            is_taken = (self._path / contract.voice_file(voice.name)).exists()
            if publish and relative.startswith(PRIVATE) and is_taken:
                raise InputError(
                    f"{self._path}: it already publishes another voice {voice.name}. "
                    f"Rename {relative} first."
                )
            self._write(draft, voice, publish)

    def _file_of(self, name: str) -> str:
        files = all_voices(self._path)
        if (known := match_name(name, files)) is None:
            raise InputError(f"{self._path}: no voice {name!r}.{suggest(name, files)}")
        return files[known].relative_to(self._path).as_posix()

    def _free_name(self, name: str, replace: bool) -> str:
        name = unicodedata.normalize("NFC", name)
        is_plain = all(c in "-_" or unicodedata.category(c)[0] in "LMN" for c in name)
        if not (is_plain and re.fullmatch(r"\w.{0,39}", name)):
            raise InputError(
                f"Expected a name of up to 40 letters, digits, - or _; found {name!r}."
            )
        for taken in self._pipeline.voices:
            # On a Mac, names that differ only in case are one file.
            if match_name(name.casefold(), [taken.casefold()]) and not (replace and taken == name):
                raise InputError(
                    f"{self._path}: it has a voice {taken}. Choose another name, or give that "
                    "one with --replace."
                )
        return name

    def _require_room(self, name: str, text: str, frames: int) -> None:
        Planner(self._settings, self._prompter, Style()).require_room(name, (text, frames))
        if frames + len(self._prompter.encode(text)) > self._settings.voice_room:
            _log.warning(
                "%s is longer than the buckets were sized for, so it will speak in shorter parts. "
                "A rebuild makes room for it.",
                name,
            )

    def _store(
        self,
        name: str,
        text: str,
        rms: float,
        codes: Array,
        source: dict[str, Any],
        *,
        replace: bool,
        publish: bool,
    ) -> Voice:
        if self._manifest.get("stand_in"):
            source["stand_in"] = True
        voice = Voice(name=name, text=text, rms=rms, codes=codes, source=source)
        with self._editing() as draft:
            self._free_name(name, replace)  # again, now that no one else can write
            self._write(draft, voice, publish)
        if not publish:
            command = shlex.join([contract.NAME, "voice", "publish", str(self._path), name])
            _log.info("%s stays on this machine. To have `push` send it, run: %s", name, command)
        return voice

    def _write(self, draft: Draft, voice: Voice, publish: bool) -> None:
        """Write it as published or as private, and remove the other copy."""
        public = contract.voice_file(voice.name)
        if publish:
            draft.remove(f"{PRIVATE}/{public}")
            draft.write_json(public, voice.document(), schema=contract.VOICE_SCHEMA)
            draft.measure_files()
            draft.manifest["files"][public]["added"] = True  # so a pull into this folder keeps it
        else:
            if voice.name not in private_voices(
                self._path
            ):  # else the public file is another voice
                draft.remove(public)
            draft.write_json(f"{PRIVATE}/{public}", voice.document())

    @contextmanager
    def _editing(self) -> Iterator[Draft]:
        """A draft, after which `omnivoice.json` lists the published voices."""
        with bundle_spec.edit(self._path) as draft:
            before = indexed_names(draft.manifest, contract.VOICE_INDEX)
            yield draft
            draft.measure_files()
            names = indexed_names(draft.manifest, contract.VOICE_INDEX)
            if (config := read_json(self._path / contract.CONFIG))["voices"] != names:
                draft.write_json(contract.CONFIG, config | {"voices": names})
            draft.manifest["indexes"] = [contract.VOICE_INDEX]
            for relative in (contract.CONFIG, *map(contract.voice_file, {*before, *names})):
                draft.keep_verified(relative)


def list_voices(bundle: StrPath) -> list[Voice]:
    path = open_bundle(bundle).path
    settings = Settings.read(path)
    return [find_voice(path, name, settings) for name in all_voices(path)]


def prepare_recording(audio: Array, rate: int, samples_per_frame: int) -> tuple[Array, float]:
    """As upstream: a normal level, short pauses and whole frames. Also the RMS that it had."""
    rms = float(np.sqrt(np.mean(np.square(audio))))
    blocks = silence.to_blocks(audio * NORMAL_RMS / rms if rms < NORMAL_RMS else audio, rate)
    blocks = silence.shorten_pauses(blocks, _PAUSE_BLOCKS)
    speech = silence.from_blocks(silence.trim(blocks, lead=_LEAD_BLOCKS, trail=_TRAIL_BLOCKS))
    return speech[: len(speech) // samples_per_frame * samples_per_frame], rms
