"""Cuts a text into parts that each fit a bucket, in frames and in positions."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import regex

from coreml_model_kit.runtime import PHRASE, is_one_phrase, is_speakable, pack
from mlprogram import InputError
from omnivoice_coreml.contract import Bucket
from omnivoice_coreml.runtime.bundle import Settings
from omnivoice_coreml.runtime.duration import Reference
from omnivoice_coreml.runtime.prompt import Prompter, Style

SLOWEST, FASTEST = 0.25, 4.0

_LEAST_ROOM = 48  # positions that a voice must leave: a word or two, and their frames
_OPENING_CHARACTERS = 4096  # the first part lies within these
# A tag such as [question-en], or a pronunciation such as [B EY1 S], means nothing in halves.
_TAG = r"\[(?:[a-z-]{1,20}|[A-Z][A-Z0-2 ]{0,99})\]"
_cut = partial(pack, keep=re.compile(_TAG))
_TAG_OR_NUMBER = regex.compile(f"{_TAG}|{PHRASE.pattern}")

Pace = Callable[[str], int]
"""The frames for a text, or for a part of it."""


@dataclass(frozen=True, kw_only=True)
class Part:
    text: str
    frames: int
    text_ids: list[int]
    bucket: Bucket


def choose_pace(
    settings: Settings, text: str, voice: Reference | None, speed: float, duration: float | None
) -> Pace:
    """A `duration` wins over `speed`, and is shared among the parts by their weights."""
    rules = settings.duration
    if not SLOWEST <= speed <= FASTEST:
        raise InputError(f"--speed: expected {SLOWEST:g} to {FASTEST:g}, found {speed}.")
    if duration is None:
        return lambda part: rules.frames(part, voice, speed)

    natural = rules.estimate(text, voice) / settings.frame_rate
    shortest, longest = math.floor(natural / FASTEST * 10) / 10, math.ceil(natural / SLOWEST)
    if not (duration > 0 and shortest <= duration <= longest):
        raise InputError(
            f"--duration: expected {shortest:g} to {longest:g} seconds for a text that takes about "
            f"{natural:.1f}, found {duration}."
        )
    total, weight = max(1, int(duration * settings.frame_rate)), rules.weigh(text) or 1
    return lambda part: max(1, round(total * rules.weigh(part) / weight))


class Planner:
    def __init__(self, settings: Settings, prompter: Prompter, style: Style) -> None:
        self._settings, self._prompter, self._style = settings, prompter, style

    def require_room(self, name: str, voice: Reference) -> None:
        transcript, frames = voice
        taken = len(self._prompter.ids("", self._style, transcript)) + frames
        most = max(bucket.cond for bucket in self._settings.buckets) - _LEAST_ROOM
        if taken > most:
            seconds = frames / self._settings.frame_rate
            raise InputError(
                f"The voice {name} is too long for this bundle's buckets: its {seconds:.1f} s and "
                f"its transcript take {taken} positions, and there are {most}. Use a shorter "
                "recording, or build with a greater --longest-voice."
            )

    def outline(self, text: str, pace: Pace, voice: Reference | None) -> list[str]:
        """Cut text whose numbers are not spelled yet into rough parts, never inside a number."""
        if self._part(text, pace, voice):
            return [text]
        # The voice that the first part will set is not known yet, but its greatest size is.
        voice = voice or ("", self._settings.voice_room)

        def fits(piece: str) -> bool:
            return self._part(piece, pace, voice) is not None or is_one_phrase(piece)

        pieces = (span.of(text) for span in pack(text, fits, keep=_TAG_OR_NUMBER))
        return list(filter(is_speakable, pieces))

    def plan(
        self, text: str, pace: Pace, voice: Reference | None, *, more_follows: bool = False
    ) -> list[Part]:
        """Without a voice, the first part is the voice of the others, and so is kept short."""
        if (voice or not more_follows) and (whole := self._part(text, pace, voice)):
            return [whole]
        parts: list[Part] = []
        start = 0
        while voice is None:  # again, if the text opens with a long run of marks
            opening = text[start : start + _OPENING_CHARACTERS]
            opening = opening[: self._end_of_opening(opening, pace)]
            start += len(opening)
            if parts := self._pack(opening, pace, None):
                voice = (parts[0].text, parts[0].frames)
        return parts + self._pack(text[start:], pace, voice)

    def _part(self, text: str, pace: Pace, voice: Reference | None) -> Part | None:
        frames = pace(text)
        if self._settings.bucket_for(0, frames) is None:  # refuse before tokenizing a long text
            return None
        transcript, voice_frames = voice or (None, 0)
        ids = self._prompter.ids(text, self._style, transcript)
        bucket = self._settings.bucket_for(len(ids) + voice_frames, frames)
        return Part(text=text, frames=frames, text_ids=ids, bucket=bucket) if bucket else None

    def _pack(self, text: str, pace: Pace, voice: Reference | None) -> list[Part]:
        spans = _cut(text, lambda piece: self._part(piece, pace, voice) is not None)
        parts = (self._part(span.of(text), pace, voice) for span in spans)
        return [part for part in parts if part and is_speakable(part.text)]

    def _end_of_opening(self, text: str, pace: Pace) -> int:
        room = self._settings.voice_room

        def size(piece: str) -> float:
            part = self._part(piece, pace, None)
            return part.frames + len(self._prompter.encode(piece)) if part else math.inf

        end = _cut(text, lambda piece: size(piece) <= room)[0].end
        opening, rest = text[:end], text[end:]
        # "Hello." alone is too little to know a speaker by.
        if size(opening) < room / 3 and rest.strip():
            end += _cut(rest, lambda piece: size(f"{opening} {piece}") <= room)[0].end
        return end
