"""Greedy decoding, and more candidates from the choices that it passed over.

With little context, zenz can loop or begin a new prompt, so the search watches for both.
"""

import codecs
import heapq
import itertools
from dataclasses import dataclass
from typing import Literal

import numpy as np

from bundle_spec.metrics import log_softmax
from mlprogram import InputError, NotFiniteError
from mlprogram.types import Array
from zenz_coreml.runtime.prompt import MARKERS, to_katakana
from zenz_coreml.runtime.scorer import Scorer
from zenz_coreml.runtime.tokenizer import Tokenizer

StopReason = Literal["end", "marker", "loop", "length"]

_LONGEST_UNIT = 32
_EXTRA_REPEATS = 3  # beyond what the reading itself repeats: ははは may well be ハハハ

_RUNNERS_UP = 2  # for each position, as in azooKey
_TRIES_PER_CANDIDATE = 3  # different tokens can spell one text, and a branch can go wrong


def complete_characters(data: bytes) -> str:
    """The text, less a character whose last bytes are still to come."""
    return codecs.getincrementaldecoder("utf-8")("replace").decode(data)


class Guard:
    """Detects a loop or a prompt marker in the output for one katakana reading."""

    def __init__(self, reading: str) -> None:
        self._reading = reading
        self._loop_at = _most_repeats(reading) + _EXTRA_REPEATS

    def cut(self, text: str) -> tuple[str, StopReason] | None:
        """What to keep and why, if decoding must stop here."""
        if marker := MARKERS.search(text):
            return text[: marker.start()], "marker"
        for size in range(1, min(_LONGEST_UNIT, len(text) // self._loop_at) + 1):
            unit = text[-size:]
            # Digits repeat with good reason: イチオク is 100000000.
            if text.endswith(unit * self._loop_at) and not unit.strip(",，").isdecimal():
                copies = 1
                while to_katakana(unit) * (copies + 1) in self._reading:
                    copies += 1
                while text.endswith(unit):
                    text = text.removesuffix(unit)
                return text + unit * copies, "loop"
        return None


def _most_repeats(text: str) -> int:
    """The most times that any substring repeats back to back."""
    most = 1
    for size in range(1, min(_LONGEST_UNIT, len(text) // 2) + 1):
        for same, run in itertools.groupby(a == b for a, b in zip(text, text[size:], strict=False)):
            if same:
                most = max(most, 1 + len(list(run)) // size)
    return most


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """`stop_reason` is "end" if the model finished. Otherwise the text was cut:

    "marker" where the model began a new prompt, "loop" where it repeated itself, and "length" at
    the token limit. `log_probability` is that of every token generated.
    """

    text: str
    stop_reason: StopReason
    log_probability: float


@dataclass(frozen=True, order=True)
class _Branch:
    """A prefix to decode from. `regret` is the log-probability that it loses against greedy."""

    regret: float
    tokens: tuple[int, ...]
    log_probability: float


def log_probabilities(scorer: Scorer, ids: list[int], first: int) -> Array:
    """[len(ids) - first, vocabulary]."""
    logits = scorer.logits(ids, first)
    if not np.isfinite(logits).all():
        raise NotFiniteError(
            "The model's logits are not finite. Try other compute units, or the 8-bit variant."
        )
    return log_softmax(logits)


class Search:
    """The conversions of one prompt, whose katakana reading is `reading`."""

    def __init__(
        self,
        scorer: Scorer,
        tokenizer: Tokenizer,
        prompt: list[int],
        reading: str,
        max_tokens: int | None,
    ) -> None:
        self._scorer = scorer
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._guard = Guard(reading)
        self._branches = [_Branch(0.0, (), 0.0)]
        self._reading_length = len(tokenizer.encode(reading))
        # A rare kanji takes several tokens, and a Latin word one for each letter.
        self._limit = 2 * self._reading_length + 16 if max_tokens is None else max_tokens

    def best(self, count: int) -> list[Conversion]:
        """The greedy conversion, then others that the model finished, likeliest first."""
        greedy = self._complete(self._branches.pop(), branch=count > 1)
        if greedy is None:
            raise InputError(
                f"The reading is too long: its prompt takes {len(self._prompt)} of the "
                f"{self._scorer.context} tokens of context, which leaves too few for the text. "
                "Convert it in parts, or build with a larger --context."
            )
        others: dict[str, Conversion] = {}
        for _ in range(_TRIES_PER_CANDIDATE * count):
            if len(others) == count - 1 or not self._branches:
                break
            found = self._complete(heapq.heappop(self._branches), branch=True)
            if found is None or found.stop_reason != "end":
                continue
            if found.text not in ("", greedy.text) and "\ufffd" not in found.text:
                others.setdefault(found.text, found)
        return [greedy, *sorted(others.values(), key=lambda each: -each.log_probability)]

    def _complete(self, start: _Branch, *, branch: bool) -> Conversion | None:
        """Decode greedily from `start`. None if the context is too short for the reading."""
        tokens, total = list(start.tokens), start.log_probability
        while (stop := self._stop(tokens)) is None:
            ids = self._prompt + tokens
            if len(ids) > self._scorer.context:
                return None
            (row,) = log_probabilities(self._scorer, ids, len(ids) - 1)
            best = int(row.argmax())
            if branch:
                for token in np.argsort(-row, kind="stable")[1 : 1 + _RUNNERS_UP].tolist():
                    regret = start.regret + row[best] - row[token]
                    heapq.heappush(
                        self._branches, _Branch(regret, (*tokens, token), total + row[token])
                    )
            tokens.append(best)
            total += row[best]
        return Conversion(text=stop[0], stop_reason=stop[1], log_probability=float(total))

    def _stop(self, tokens: list[int]) -> tuple[str, StopReason] | None:
        data = self._tokenizer.to_bytes(tokens)
        if tokens and not self._tokenizer.is_text(tokens[-1]):
            is_end = tokens[-1] == self._tokenizer.end_id
            return data.decode(errors="replace"), "end" if is_end else "marker"
        text = complete_characters(data)
        if cut := self._guard.cut(text):
            return cut
        is_full = len(self._prompt) + len(tokens) > self._scorer.context
        if len(tokens) >= self._limit or (is_full and len(tokens) > self._reading_length):
            return text, "length"
        return None
