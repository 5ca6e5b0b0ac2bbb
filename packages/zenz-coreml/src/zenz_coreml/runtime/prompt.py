"""The v3.1 prompt: optional conditions, the left context, then the reading, each after a marker."""

import logging
import unicodedata
from collections.abc import Callable
from typing import TypedDict

import regex

from mlprogram import InputError

READING, OUTPUT = "\uee00", "\uee01"
MARKERS = regex.compile("[\uee00-\uee0f]")

# In prompt order: the marker, and how many characters from the end are kept.
_PARTS = {
    "profile": ("\uee03", 25),
    "topic": ("\uee04", 25),
    "style": ("\uee05", 25),
    "preference": ("\uee06", 25),
    "left_context": ("\uee02", 40),
}
_CODE_POINTS_PER_CHARACTER = 32  # more than any emoji sequence has
_KATAKANA = {code: code + 0x60 for code in range(0x3041, 0x3097)}
_KANA = regex.compile(r"[\p{Hiragana}\p{Katakana}]")
_HALF_WIDTH_OR_DECOMPOSED = regex.compile("[\uff61-\uff9f]+|[\u3041-\u30fe][\u3099\u309a]")

_log = logging.getLogger(__name__)


class Conditions(TypedDict, total=False):
    """What steers a conversion. zenz was trained with the first two; the rest are experimental."""

    left_context: str
    profile: str
    topic: str
    style: str
    preference: str


def to_katakana(text: str) -> str:
    return _standard_kana(text).translate(_KATAKANA)


def has_kana(text: str) -> bool:
    return bool(_KANA.search(text))


def build_prompt(reading: str, conditions: Conditions, can_encode: Callable[[str], bool]) -> str:
    """The prompt's text. No marker in it comes from the caller."""
    if unknown := set(conditions) - set(_PARTS):
        raise TypeError(f"unknown condition {min(unknown)!r}; expected one of {', '.join(_PARTS)}")
    if not reading:
        raise InputError("The reading is empty.")
    parts = []
    for name, (marker, limit) in _PARTS.items():
        tail = str(conditions.get(name) or "")[-limit * _CODE_POINTS_PER_CHARACTER :]
        text = _widen_spaces("".join(regex.findall(r"\X", _standard_kana(tail))[-limit:]))
        # The user cannot choose what a document holds, so drop a bad character, not the call.
        if dropped := _unusable(text, can_encode):
            _log.warning("Left out of %s, as the model cannot read it: %s", name, _names(dropped))
            text = "".join(character for character in text if character not in dropped)
        if text:
            parts.append(marker + text)
    katakana = require_usable(to_katakana(reading), "reading", can_encode)
    return "".join([*parts, READING, katakana, OUTPUT])


def require_usable(text: str, what: str, can_encode: Callable[[str], bool]) -> str:
    """A reading or a draft as the model takes it, or an error that names what it cannot take."""
    text = _widen_spaces(text)
    if unusable := _unusable(text, can_encode):
        raise InputError(
            f"The {what} holds {_names(unusable)}: a prompt marker, a line break or a character "
            "that the tokenizer lacks. Remove it, or convert the parts around it."
        )
    return text


def _standard_kana(text: str) -> str:
    """Only kana are normalised: NFC would also replace kanji variants, as used in names."""
    return _HALF_WIDTH_OR_DECOMPOSED.sub(lambda kana: unicodedata.normalize("NFKC", kana[0]), text)


def _widen_spaces(text: str) -> str:
    """zenz has no token for a space. Input methods send the ideographic one."""
    return text.replace(" ", "\u3000")


def _unusable(text: str, can_encode: Callable[[str], bool]) -> set[str]:
    return {c for c in set(text) if c in "\r\n" or MARKERS.match(c) or not can_encode(c)}


def _names(characters: set[str]) -> str:
    return ", ".join(f"U+{ord(character):04X}" for character in sorted(characters)[:8])
