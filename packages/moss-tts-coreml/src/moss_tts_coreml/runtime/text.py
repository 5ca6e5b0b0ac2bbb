"""From a user's text to the parts that are spoken one by one.

The result differs from upstream's on purpose:

- A list's numbers are spoken, since `12. Juni` may be a date.
- A line that looks wrapped goes on in the next. Upstream ends a sentence at each line break.
- Only phrases with a digit are spelled. Upstream also expands `Dr.` and `&`.
- Each sentence has its own language, and digits alone are English. Upstream has one language for
  the text, and reads digits alone as Chinese.
- Cents, ranges, decades and spans of years are read as people say them.
"""

from collections.abc import Callable

import regex

from coreml_model_kit.runtime import (
    PHRASE,
    Speller,
    is_one_phrase,
    is_speakable,
    pack,
    require_speakable,
    to_plain_text,
)
from moss_tts_coreml.runtime.cleanup import clean_up

_UNPUNCTUATED_END = regex.compile(
    r"""([\p{L}\p{M}\p{N}\p{S}%])[\p{Pe}\p{Pf}"']{0,4}$""", regex.MULTILINE
)
_FULL_WIDTH = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}ー]")


class Script:
    """A text in parts that each fit.

    Spelling is slow, so a part's numbers are spelled only when its turn comes.
    """

    def __init__(self, text: str, fits: Callable[[str], bool], *, normalize: bool) -> None:
        self._fits = fits
        plain = require_speakable(to_plain_text(text, keep_short_lines=normalize))
        if normalize:
            plain = clean_up(plain)
            self._spell: Speller | None = Speller(plain)
            self.parts = _split(plain, lambda part: fits(part) or is_one_phrase(part), PHRASE)
        else:
            self._spell = None
            # Without final punctuation the model tends to repeat itself, so every line gets some.
            self.parts = _split(_UNPUNCTUATED_END.sub(_with_full_stop, plain), fits)

    def utterances(self, part: str) -> list[str]:
        """What the model is given for a part: one text, unless its numbers make it too long."""
        if self._spell is None:
            return [part]
        return _split(self._spell(part), self._fits)


def pause_after(utterance: str) -> float:
    """In seconds, as upstream has it: longer after a few words."""
    return 0.40 if len(utterance.split()) <= 4 else 0.24


def _split(
    text: str, fits: Callable[[str], bool], keep: regex.Pattern[str] | None = None
) -> list[str]:
    parts = (span.of(text) for span in pack(text, fits, keep=keep))
    return [part for part in parts if is_speakable(part)]


def _with_full_stop(end: regex.Match[str]) -> str:
    return end[0] + ("。" if _FULL_WIDTH.match(end[1]) else ".")
