"""What a speech pipeline returns."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlprogram import Error, NotFiniteError
from mlprogram.types import Array


class SpeechError(Error):
    """The model did not produce whole, finite speech."""


class _NotFiniteSpeechError(SpeechError, NotFiniteError):
    pass


@dataclass(frozen=True, kw_only=True, eq=False)
class Chunk:
    """The next stretch of a stream.

    `audio` is float32 [samples, channels], and `codes` int32 [frames, codebooks]; a pause has no
    frames. Long text is spoken in `parts` parts, and this is from `part`, counted from 0.
    `is_whole` says that it is all of that part. `text` is what the model was given to say. Only
    the first chunk of each utterance has it.
    """

    audio: Array
    codes: Array
    part: int
    parts: int
    is_whole: bool = False
    text: str = ""


@dataclass(frozen=True, kw_only=True)
class Report:
    """Times run from the request. `real_time_factor` is `elapsed_s` over `audio_s`.

    `text` is what the model was given to say, after any clean-up and spelling of numbers.
    """

    engine: str
    seed: int
    sample_rate: int
    parts: int
    frames: int
    audio_s: float
    first_audio_s: float
    elapsed_s: float
    real_time_factor: float
    text: str = ""


@dataclass(frozen=True, kw_only=True, eq=False)
class Speech:
    """A stream's chunks, joined. It also unpacks: `audio, codes, report = speech`."""

    audio: Array
    codes: Array
    report: Report

    def __iter__(self) -> Iterator[Any]:
        return iter((self.audio, self.codes, self.report))


class Recorder:
    """Counts and times one request's chunks. The clock starts when it is made."""

    def __init__(self, *, engine: str, seed: int, sample_rate: int) -> None:
        self._engine, self._seed, self._rate = engine, seed, sample_rate
        self._parts = self._frames = self._samples = 0
        self._texts: list[str] = []
        self._first = self._last = self._start = time.perf_counter()

    def watch(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        for chunk in chunks:
            require_finite(chunk.audio, "The audio")
            self._last = time.perf_counter()
            if not self._samples:
                self._first = self._last
            self._parts = chunk.parts
            if chunk.text:
                self._texts.append(chunk.text)
            self._frames += len(chunk.codes)
            self._samples += len(chunk.audio)
            yield chunk
        if not self._samples:
            raise SpeechError("The model made no audio. Try another --seed.")

    def report(self) -> Report:
        """The report on the chunks so far."""
        audio, elapsed = self._samples / self._rate, self._last - self._start
        return Report(
            engine=self._engine,
            seed=self._seed,
            sample_rate=self._rate,
            parts=self._parts,
            frames=self._frames,
            audio_s=audio,
            first_audio_s=self._first - self._start,
            elapsed_s=elapsed,
            real_time_factor=elapsed / audio,
            text=" ".join(self._texts),
        )

    def collect(self, chunks: Iterable[Chunk]) -> Speech:
        made = list(self.watch(chunks))
        return Speech(
            audio=np.concatenate([chunk.audio for chunk in made]),
            codes=np.concatenate([chunk.codes for chunk in made]),
            report=self.report(),
        )


def require_finite(values: Array, what: str) -> Array:
    if not np.isfinite(values).all():
        raise _NotFiniteSpeechError(
            f"{what} came out as NaN or infinity. Try --compute-units cpuOnly, and look for the "
            "cause with `verify --engine numpy-fp16`."
        )
    return values
