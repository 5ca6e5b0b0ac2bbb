"""From a user's text to the parts that are spoken one by one."""

from collections.abc import Callable

import regex

from coreml_model_kit.runtime.plain_text import is_speakable, require_speakable, to_plain_text
from coreml_model_kit.runtime.sentences import pack

_OPEN_END = regex.compile(r"""([\p{L}\p{M}\p{N}\p{S}%])[\p{Pe}\p{Pf}"']{0,4}$""", regex.MULTILINE)
_FULL_WIDTH = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}ー]")


def split_into_parts(text: str, fits: Callable[[str], bool]) -> list[str]:
    """Without final punctuation the model tends to repeat itself, so every line gets some."""
    plain = _OPEN_END.sub(_closed, require_speakable(to_plain_text(text)))
    parts = (span.of(plain) for span in pack(plain, fits))
    return [part for part in parts if is_speakable(part)]


def pause_after(part: str) -> float:
    """In seconds, as upstream has it: longer after a few words."""
    return 0.40 if len(part.split()) <= 4 else 0.24


def _closed(end: regex.Match[str]) -> str:
    return end[0] + ("。" if _FULL_WIDTH.match(end[1]) else ".")
