"""When a conversion has gone wrong. With little context, zenz can loop or begin a new prompt."""

import codecs
import itertools
from typing import Literal

from zenz_coreml.runtime.prompt import MARKERS, to_katakana

StopReason = Literal["end", "marker", "loop", "length"]

_LONGEST_UNIT = 32
_EXTRA_REPEATS = 3  # beyond what the reading itself repeats: ははは may well be ハハハ


def complete_characters(data: bytes) -> str:
    """The text, less a character whose last bytes are still to come."""
    return codecs.getincrementaldecoder("utf-8")("replace").decode(data)


class Guard:
    """Watches the output for one katakana reading."""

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
    """How many times in a row anything stands in `text`."""
    most = 1
    for size in range(1, min(_LONGEST_UNIT, len(text) // 2) + 1):
        for same, run in itertools.groupby(a == b for a, b in zip(text, text[size:], strict=False)):
            most = max(most, 1 + len(list(run)) // size if same else 1)
    return most
