"""Which words may change: those that the caller names, or else those that a dictionary lacks."""

import logging
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from numbers import Integral
from pathlib import Path
from typing import Any

import regex

from bundle_spec.errors import FileError
from bundle_spec.textfile import parse_json
from coreml_model_kit.runtime.sentences import Span
from gemma_ru_coreml.runtime.document import read_document
from gemma_ru_coreml.runtime.words import WORD, find_words, fold, plain
from mlprogram import InputError

Flag = str | tuple[int, int]
"""A word or phrase, wherever it stands; or `start` and `end`, in code points."""

_OFFSETS = regex.compile(r"(-?\d{1,18})\s*[:,;\s-]\s*(-?\d{1,18})")
_RUSSIAN = regex.compile(r"[а-яё]{2,}|[а-яё]+(?:-[а-яё]+)+")
_COMPOUND = regex.compile(rf"{WORD.pattern}(?:-{WORD.pattern})*+")
_NOT_PROSE = regex.compile(r"://|www\.|[@#_\\]|/.*/|\.(?:[a-z]{2,}|рф|рус)\b", regex.IGNORECASE)
_INSIDE_A_WORD = regex.compile(r"(?<=[\p{L}\p{N}][\p{M}\xad]*)\xad?[\p{L}\p{M}\p{N}]")

_log = logging.getLogger(__name__)


def resolve_flags(text: str, flags: Iterable[Flag] | None) -> list[Span]:
    """In order, with those that overlap joined."""
    if flags is None:
        return list(unknown_words(text))
    if isinstance(flags, str):
        raise TypeError("flags must be a list of words or offsets, not one string")
    given = list(flags)
    spans = [_checked(text, flag) for flag in given if not isinstance(flag, str)]
    spans += _occurrences(text, [flag for flag in given if isinstance(flag, str)])
    joined: list[Span] = []
    for span in sorted(spans, key=lambda each: each.start):
        if joined and span.start < joined[-1].end:
            joined[-1] = Span(joined[-1].start, max(span.end, joined[-1].end))
        else:
            joined.append(span)
    return joined


def unknown_words(text: str) -> Iterator[Span]:
    """Russian words that pymorphy3 does not know, apart from abbreviations and addresses."""
    for stretch in regex.finditer(r"\S+", text):
        if _NOT_PROSE.search(stretch[0]):
            continue
        for word in _COMPOUND.finditer(text, *stretch.span()):
            if not word[0].isupper() and _is_unknown(plain(word[0])):
                yield Span(*word.span())


def parse_flag(text: str) -> Flag:
    """`4:9`, or a word."""
    offsets = _OFFSETS.fullmatch(text.strip())
    return (int(offsets[1]), int(offsets[2])) if offsets else text


def read_flags(path: Path) -> list[Flag]:
    """One flag on each line; or a JSON list of words, [start, end] or {"start", "end"}."""
    text = read_document(path).text
    if not text.strip():
        _log.warning("%s is empty, so it flags nothing.", path)
    items: Any = [parse_flag(line) for line in text.splitlines() if line.strip()]
    if regex.search(r"^[^\S\n]*+[\[{]", text, regex.MULTILINE):  # also after a comment or a fence
        items = parse_json(text, str(path))
    if not isinstance(items, list):
        raise FileError(f"{path}: expected a list of flags.")
    flags: list[Any] = [(i.get("start"), i.get("end")) if isinstance(i, dict) else i for i in items]
    for item, flag in zip(items, flags, strict=True):
        if not (WORD.search(flag) if isinstance(flag, str) else _is_pair(flag)):
            raise FileError(f"{path}: expected a word, or a start and an end; found {item!r:.80}.")
    return flags


def _is_pair(flag: Any) -> bool:
    is_two = isinstance(flag, tuple | list) and len(flag) == 2
    return is_two and all(isinstance(n, Integral) and not isinstance(n, bool) for n in flag)


def _checked(text: str, flag: Any) -> Span:
    if not _is_pair(flag):
        raise InputError(f"Expected a flag to be a word, or a start and an end; found {flag!r}.")
    start, end = map(int, flag)
    units = "Offsets count code points from 0, not bytes or UTF-16 units."
    if not 0 <= start < end <= len(text):
        raise InputError(f"Flag {start}:{end}: expected 0 <= start < end <= {len(text)}. {units}")
    if any(_INSIDE_A_WORD.match(text, offset) for offset in (start, end)):
        raise InputError(f"Flag {start}:{end} cuts a word: {text[start:end][:40]!r}. {units}")
    return Span(start, end)


def _occurrences(text: str, phrases: list[str]) -> list[Span]:
    wanted = {tuple(map(fold, WORD.findall(phrase))): phrase for phrase in phrases}
    if () in wanted:
        raise InputError(f"Expected a flag to be a word or START:END; found {wanted[()]!r}.")
    words = find_words(text) if wanted else []
    folded = [fold(word.of(text)) for word in words]
    spans, found = [], set()
    for length in {len(key) for key in wanted}:
        for first in range(len(words) - length + 1):
            if (key := tuple(folded[first : first + length])) in wanted:
                spans.append(Span(words[first].start, words[first + length - 1].end))
                found.add(key)
    if missing := [phrase for key, phrase in wanted.items() if key not in found]:
        _log.warning("Flagged, but not in the text: %s", ", ".join(missing[:10]))
    return spans


@lru_cache(maxsize=2**16)
def _is_unknown(word: str) -> bool:
    if not _RUSSIAN.fullmatch(word):
        return False
    is_known = _dictionary().word_is_known
    return not is_known(word) and not all(map(is_known, word.split("-")))


@cache
def _dictionary() -> Any:
    import pymorphy3

    return pymorphy3.MorphAnalyzer()
