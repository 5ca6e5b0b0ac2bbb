"""The runtime's public face."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import TypedDict, Unpack

import numpy as np

from bundle_spec import ComputeUnitsChoice
from coreml_model_kit.runtime import (
    Chunk as Chunk,
    Recorder,
    Report as Report,
    Speech as Speech,
    seeded,
)
from mlprogram import Engine, InputError, uses_core_ml
from mlprogram.types import StrPath
from omnivoice_coreml import contract
from omnivoice_coreml.runtime.bundle import Settings, open_bundle, require_same_sizes
from omnivoice_coreml.runtime.duration import Reference
from omnivoice_coreml.runtime.finishing import Finisher
from omnivoice_coreml.runtime.graphs import Graphs
from omnivoice_coreml.runtime.parts import Part, Planner, choose_pace
from omnivoice_coreml.runtime.prompt import Prompter, Style, clean_text, number_speller
from omnivoice_coreml.runtime.sampler import MAX_STEPS, unmask
from omnivoice_coreml.runtime.style import resolve_instruct, resolve_language
from omnivoice_coreml.runtime.voices import Voice, all_voices, find_voice


class Options(TypedDict, total=False):
    """The keywords of `Pipeline.stream`."""

    voice: StrPath | None
    instruct: str | None
    language: str | None
    quality: str | int
    speed: float
    duration: float | None
    normalize: bool


class Pipeline:
    """Speaks text with one bundle. It is not for several threads at once.

    A function is loaded when first needed. At most `max_loaded` stay loaded: by default, one of
    each graph.
    """

    channels = 1

    def __init__(
        self,
        bundle: StrPath,
        *,
        engine: Engine = "auto",
        compute_units: ComputeUnitsChoice = None,
        max_loaded: int = 2,
    ) -> None:
        if max_loaded < 1:
            raise InputError(f"Expected max_loaded to be at least 1, found {max_loaded}.")
        self._session = open_bundle(bundle, engine, compute_units, max_loaded)
        self._settings = self._session.read(
            contract.CONFIG, lambda path: Settings.read(path.parent)
        )
        require_same_sizes(self._session, self._settings)
        self._graphs = Graphs(self._session, self._settings)
        self._on_core_ml = uses_core_ml(engine)
        self.sample_rate = self._settings.sample_rate

    @cached_property
    def engine(self) -> str:
        # On a Mac, loading a function only to ask it could mean compiling it.
        return "coreml" if self._on_core_ml else self._session.model(contract.DECODER).engine

    @property
    def voices(self) -> list[str]:
        return list(all_voices(self._session.path))

    def estimate_frames(
        self,
        text: str,
        *,
        voice: StrPath | None = None,
        speed: float = 1.0,
        language: str | None = None,
        normalize: bool = False,
    ) -> int:
        """Upstream's estimate for the whole text, at 25 frames a second. It runs no graph."""
        text = clean_text(text)
        if normalize:
            text = number_speller(text, resolve_language(language))(text)
        return choose_pace(self._settings, text, _reference(self._voice(voice)), speed, None)(text)

    def synthesize(self, text: str, *, seed: int = 0, **options: Unpack[Options]) -> Speech:
        """The chunks of `stream`, joined."""
        recorder = Recorder(engine=self.engine, seed=seed, sample_rate=self.sample_rate)
        return recorder.collect(self.stream(text, seed=seed, **options))

    def stream(
        self,
        text: str,
        *,
        seed: int = 0,
        voice: StrPath | None = None,
        instruct: str | None = None,
        language: str | None = None,
        quality: str | int = contract.DEFAULT_QUALITY,
        speed: float = 1.0,
        duration: float | None = None,
        normalize: bool = False,
    ) -> Iterator[Chunk]:
        """One chunk for each part of the text. Bad input is refused at the call.

        `voice` is a name in the bundle, or the path of a voice's file. Without one, the model
        picks a speaker, whom `instruct` can describe. `quality` is a level, or a number of steps.
        `duration` is in seconds, and wins over `speed`. `normalize` spells out English and Chinese
        numbers; a part that grows too long by it comes in several chunks.
        """
        text, random, steps = clean_text(text), seeded(seed), self._steps(quality)
        style = Style(resolve_language(language), resolve_instruct(instruct, text))
        speaker = self._voice(voice)
        reference = _reference(speaker)
        spell = number_speller(text, style.language) if normalize else None
        if spell and duration is not None:  # dividing a duration needs all the final text
            text, spell = spell(text), None
        pace = choose_pace(self._settings, text, reference, speed, duration)
        planner = Planner(self._settings, self._prompter, style)
        if reference:
            planner.require_room(str(voice), reference)
        if spell is None:
            parts = planner.plan(text, pace, reference)
            return self._speak(([part] for part in parts), len(parts), speaker, steps, random)

        outline = planner.outline(text, pace, reference)
        first = planner.plan(spell(outline[0]), pace, reference, more_follows=len(outline) > 1)
        reference = reference or (first[0].text, first[0].frames)
        # Spelling is slow, so each later part is spelled only when it is about to be spoken.
        others = (planner.plan(spell(piece), pace, reference) for piece in outline[1:])
        return self._speak(chain([first], others), len(outline), speaker, steps, random)

    def _speak(
        self,
        groups: Iterable[Sequence[Part]],
        count: int,
        voice: Voice | None,
        steps: int,
        random: np.random.Generator,
    ) -> Iterator[Chunk]:
        """The caller sees `count` parts. One that spelling made too long is a group of several."""
        finisher = Finisher(self.sample_rate, voice.rms if voice else None)
        speaker = voice.codes if voice else None
        for index, group in enumerate(groups):
            for part in group:
                predict = partial(self._graphs.step, part.bucket, part.text_ids, speaker)
                codes = unmask(predict, part.frames, steps, self._settings, random)
                if speaker is None:
                    speaker = codes
                is_last = index + 1 == count and part is group[-1]
                audio = finisher.add(self._graphs.decode(codes), is_last=is_last)
                yield Chunk(
                    audio=audio[:, None],
                    codes=codes.T.copy(),
                    part=index,
                    parts=count,
                    is_whole=len(group) == 1,
                    text=part.text,
                )

    @cached_property
    def _prompter(self) -> Prompter:
        return self._session.read(
            contract.TOKENIZER, lambda path: Prompter(path, self._settings.special_tokens)
        )

    def _voice(self, voice: StrPath | None) -> Voice | None:
        if voice is None:
            return None
        found = find_voice(self._session.path, voice, self._settings)
        if found.source.get("stand_in") and self._session.manifest.get("stand_in") is False:
            raise InputError(f"A stand-in made the voice {found.name}, so it is only noise here.")
        return found

    def _steps(self, quality: str | int) -> int:
        levels = self._settings.quality_steps
        counts = {str(steps): steps for steps in range(1, MAX_STEPS + 1)} | levels
        if str(quality) not in counts:
            known = ", ".join(f"{name} ({steps})" for name, steps in levels.items())
            raise InputError(
                f"--quality: expected {known}, or 1 to {MAX_STEPS} steps; found {quality!r}."
            )
        return counts[str(quality)]


def _reference(voice: Voice | None) -> Reference | None:
    return (voice.text, voice.frames) if voice else None
