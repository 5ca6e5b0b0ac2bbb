"""Which words may change: those that the caller names, or else those that a dictionary lacks."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from numbers import Integral
from pathlib import Path
from typing import Any

import regex

from bundle_spec import FileError
from bundle_spec.strict_json import parse_json
from bundle_spec.text_files import iter_lines
from coreml_model_kit.runtime import Span
from gemma_ru_coreml.runtime.dictionary import unknown_words
from gemma_ru_coreml.runtime.document import read_document
from gemma_ru_coreml.runtime.words import WORD, find_words, fold
from mlprogram import InputError

Flag = str | tuple[int, int]
"""A word or phrase, wherever it stands; or `start` and `end`, in code points."""

_OFFSETS = regex.compile(r"(-?\d{1,18})(?:\s*+[:,;-]\s*+|\s++)(-?\d{1,18})")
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


def parse_flag(text: str) -> Flag:
    """`4:9`, or a word."""
    offsets = _OFFSETS.fullmatch(text.strip())
    return (int(offsets[1]), int(offsets[2])) if offsets else text


def read_flags(path: Path, encoding: str | None = None) -> list[Flag]:
    """One flag on each line; or a JSON list of words, [start, end] or {"start", "end"}."""
    text = read_document(path, encoding, is_one_of_several=True).text
    items: Any = [parse_flag(line) for line in iter_lines(text) if line.strip()]
    if regex.search(r"^[^\S\n]*+[\[{]", text, regex.MULTILINE):  # also after a comment or a fence
        items = parse_json(text, str(path))
    if not isinstance(items, list):
        raise FileError(f"{path}: expected a list of flags.")
    if not items:
        _log.warning("%s is empty, so it flags nothing.", path)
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
    lengths = defaultdict(set)  # of the phrases that begin with each word
    for key in wanted:
        lengths[key[0]].add(len(key))
    for first, word in enumerate(folded):
        for length in lengths.get(word, ()):
            if len(key := tuple(folded[first : first + length])) == length and key in wanted:
                spans.append(Span(words[first].start, words[first + length - 1].end))
                found.add(key)
    if missing := [phrase for key, phrase in wanted.items() if key not in found]:
        _log.warning("Flagged, but not in the text: %s", ", ".join(missing[:10]))
    return spans
