"""How many frames a text gets. The model cannot stop by itself, so this is settled beforehand."""

import bisect
import functools
import unicodedata
from collections.abc import Mapping
from typing import Any

_CLASSES = {"M": "mark", "P": "punctuation", "S": "punctuation", "Z": "space", "N": "digit"}
_TATWEEL = "\u0640"  # it only stretches an Arabic word
_RARE_IDEOGRAPHS = 0x20000

Reference = tuple[str, int]
"""A text, and the frames that a speaker took for it."""


class DurationRules:
    """Upstream's estimate, by the `duration` table of `omnivoice.json`."""

    def __init__(self, table: Mapping[str, Any]) -> None:
        self._table = table
        self._ends = [end for end, _ in table["ranges"]]
        self._weigh_character = functools.cache(self._look_up)

    def weigh(self, text: str) -> float:
        return sum(map(self._weigh_character, text))

    def estimate(self, text: str, reference: Reference | None = None) -> float:
        """At the reference's pace. Short texts are spoken more slowly."""
        fallback, low = self._table["fallback_reference"], self._table["low_threshold"]
        said, took = reference or (fallback["text"], fallback["frames"])
        frames = self.weigh(text) / (self.weigh(said) / took)
        return (
            low * (frames / low) ** (1 / self._table["boost_strength"]) if frames < low else frames
        )

    def frames(self, text: str, reference: Reference | None = None, speed: float = 1.0) -> int:
        return max(1, int(self.estimate(text, reference) / speed))

    def _look_up(self, character: str) -> float:
        kind = "mark" if character == _TATWEEL else _CLASSES.get(unicodedata.category(character)[0])
        if kind is None:
            index = bisect.bisect_left(self._ends, ord(character))
            if index < len(self._ends):
                kind = self._table["ranges"][index][1]
            elif ord(character) > _RARE_IDEOGRAPHS:
                kind = "cjk"
        return self._table["weights"].get(kind, self._table["weights"]["default"])
