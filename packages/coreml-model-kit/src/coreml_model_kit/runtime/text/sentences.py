"""Cutting text at sentences, in any script. Pieces are offsets, so the text itself is untouched."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import regex

from mlprogram import InputError

# Only those that a capital often follows: a stop before a small letter or digit ends nothing.
ABBREVIATIONS = """
mr mrs ms mx dr drs prof st mt ft jr sr sra srta dra mme mlle hr fr rev hon gen col capt lt sgt
gov sen rep pres vs cf etc inc ltd co corp dept univ ave blvd rd fig vol ch pp nr approx bzw
ул пр пер пл обл пос оз им св тов гр проф акад доц ген см ср напр рис табл гл стр гг вв др
тыс млн млрд руб коп англ лат डॉ
"""
_ABBREVIATION = regex.compile(
    r"(?<![\p{L}\p{M}\d'’])(?:"
    r"\p{Cased}\p{M}*|\p{L}{1,3}\.\p{L}{1,2}"  # initials, and the likes of e.g and Ph.D
    r"|\L<listed>)\Z",
    regex.IGNORECASE,
    listed=ABBREVIATIONS.split(),
)
_LONGEST_ABBREVIATION = 8

_CLOSERS = r"""[\p{Pe}\p{Pf}"']"""
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}]"
_LINE = regex.compile(r"[^\n\r\v\f\x85\u2028\u2029]+")
_STOP = regex.compile(
    rf"(?P<marks>[\p{{Sentence_Terminal}}…]++)(?P<closers>(?:{_CLOSERS}|\xa0»)*+)"
)
_CONTINUATION = regex.compile(r"\s*+(?P<dash>\p{Pd}\s*+)?[\p{Ps}\p{Pi}]?[\p{Ll}\d]")
_CAN_FOLLOW_A_STOP = regex.compile(rf"\s|{_UNSPACED}")
_LIST_NUMBER = regex.compile(r"\s*+\d{1,3}")
_CLAUSE_END = regex.compile(
    rf"[\p{{Terminal_Punctuation}}…—–]{_CLOSERS}*+(?=\s)|[、，；：](?<!\d.(?=\d)){_CLOSERS}*+"
)
_WORD_END = regex.compile(r"\S(?=[^\S\xa0\u202f])")
_ANY_WORD_END = regex.compile(r"\S(?=\s)")
_UNSPACED_WORD = regex.compile(r"(?:[\p{Latin}\d]++(?:[.,:．]\d++)*+\p{M}*+|\X)\p{P}*+")
_GRAPHEME = regex.compile(r"\X")


@dataclass(frozen=True)
class Span:
    start: int
    end: int

    def of(self, text: str) -> str:
        return text[self.start : self.end]


def split_sentences(text: str) -> list[Span]:
    """Only whitespace lies outside the spans. A line break ends a sentence.

    In doubt it does not cut: two sentences taken as one do less harm than half a sentence.
    """
    lines = (Span(*line.span()) for line in _LINE.finditer(text))
    return [each for line in lines for each in _cut(text, line, _sentence_ends(text, line))]


def pack(
    text: str,
    fits: Callable[[str], bool],
    *,
    keep: re.Pattern[str] | regex.Pattern[str] | None = None,
) -> list[Span]:
    """Runs of whole sentences, each as long as `fits` allows.

    A sentence that does not fit is cut at clauses, failing that at words, and last at characters.
    Only that last cut can fall inside a match of `keep`.
    """
    matches = keep.finditer(text) if keep else ()
    inside = {offset for each in matches for offset in range(each.start() + 1, each.end())}

    def fit(spans: Iterable[Span], level: int) -> list[Span]:
        pieces = []
        for span in spans:
            if fits(span.of(text)):
                pieces.append(span)
            elif level < len(_FINER_ENDS):
                ends = _FINER_ENDS[level](text, span)
                if level + 1 < len(_FINER_ENDS):
                    ends = (end for end in ends if end not in inside)
                pieces += fit(_cut(text, span, ends), level + 1)
            else:
                raise InputError(f"There is no room even for {span.of(text)[:20]!r} alone.")
        return list(_join(text, pieces, fits))

    return fit(split_sentences(text), 0)


def _sentence_ends(text: str, line: Span) -> Iterator[int]:
    # Looked for once a sentence, not at each stop: any number of spaces may come before it.
    number = _LIST_NUMBER.match(text, line.start, line.end)
    for stop in _STOP.finditer(text, line.start, line.end):
        marks, end = stop["marks"], stop.end()
        if marks[-1] in ".!?…" and not _CAN_FOLLOW_A_STOP.match(text, end):
            continue  # 3.50, or a web address
        if marks == "．" and text[end : end + 1].isdigit():
            continue
        if _ends_abbreviation(text, end) or (number and number.end() == end - 1):
            continue
        continues = _CONTINUATION.match(text, end, line.end)
        if continues and (marks[-1] in ".…" or stop["closers"] or continues["dash"]):
            continue
        yield end
        number = _LIST_NUMBER.match(text, end, line.end)


def _ends_abbreviation(text: str, end: int) -> bool:
    window = max(end - _LONGEST_ABBREVIATION - 2, 0)
    return text[end - 1] == "." and bool(_ABBREVIATION.search(text[window : end - 1]))


def _ends(pattern: regex.Pattern[str], text: str, span: Span, *, anywhere: bool) -> Iterator[int]:
    ends = (match.end() for match in pattern.finditer(text, span.start, span.end))
    return (end for end in ends if anywhere or not _ends_abbreviation(text, end))


_FINER_ENDS = (
    partial(_ends, _CLAUSE_END, anywhere=False),
    partial(_ends, _WORD_END, anywhere=False),
    partial(_ends, _ANY_WORD_END, anywhere=True),
    partial(_ends, _UNSPACED_WORD, anywhere=True),
    partial(_ends, _GRAPHEME, anywhere=True),
)


def _cut(text: str, span: Span, ends: Iterable[int]) -> Iterator[Span]:
    """`span` in pieces, each without the whitespace around it."""
    start = span.start
    for end in (*ends, span.end):
        piece = text[start:end]
        if piece.strip():
            yield Span(end - len(piece.lstrip()), start + len(piece.rstrip()))
        start = end


def _join(text: str, pieces: list[Span], fits: Callable[[str], bool]) -> Iterator[Span]:
    """Join neighbours that each fit. Doubling the step keeps the calls of `fits` few and short."""
    first = 0
    while first < len(pieces):
        start, last, step = pieces[first].start, first, 1
        while step:
            if last + step < len(pieces) and fits(text[start : pieces[last + step].end]):
                last, step = last + step, step * 2
            else:
                step //= 2
        yield Span(start, pieces[last].end)
        first = last + 1
