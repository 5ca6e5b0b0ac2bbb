"""The filter: of all that the model changed in a sentence, only flagged words may change."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import regex

from coreml_model_kit.runtime import Span
from gemma_ru_coreml.runtime.prompt import as_shown
from gemma_ru_coreml.runtime.words import Pair, align, distance, find_words, fold

# What may stand in a replacement besides words. No line break, and no markup from the model.
_REPLACEMENT = regex.compile(r"[\p{L}\p{M}\p{N}\p{Pd} \xad,.'’]+")


@dataclass(frozen=True, kw_only=True)
class Edit:
    """`original` is `text[start:end]` of the text as it was given, counted in code points."""

    start: int
    end: int
    original: str
    replacement: str


@dataclass(frozen=True)
class Filtered:
    kept: list[Edit]
    dropped: list[Edit]


def filter_edits(text: str, sentence: Span, flags: Sequence[Span], answer: str) -> Filtered | None:
    """None if `answer` is not a version of the sentence at all.

    `flags` are in order, and do not overlap. Each gets one edit at most. No edit only deletes, and
    none that reaches past its flag is kept in part.
    """
    offset = sentence.start
    old = [Span(w.start + offset, w.end + offset) for w in find_words(sentence.of(text))]
    new = find_words(answer)
    source, target = [fold(w.of(text)) for w in old], [fold(w.of(answer)) for w in new]
    pairs = align(source, target)

    def edit(run: Sequence[Pair]) -> Edit | None:
        first, end = run[0].source.start, run[-1].source.stop
        place = old[first - 1].end if first else offset  # of an added word
        span = Span(old[first].start, old[end - 1].end) if end > first else Span(place, place)
        first, end = run[0].target.start, run[-1].target.stop
        words = as_shown(answer[new[first].start : new[end - 1].end]) if end > first else ""
        if words == as_shown(span.of(text)):
            return None
        return Edit(start=span.start, end=span.end, original=span.of(text), replacement=words)

    kept: list[Edit] = []
    dropped: list[Edit] = []
    outside = set(pairs)
    for flag in flags:
        words = {i for i, word in enumerate(old) if flag.start <= word.start < word.end <= flag.end}
        touching = [n for n, pair in enumerate(pairs) if not words.isdisjoint(pair.source)]
        run = pairs[touching[0] : touching[-1] + 1] if touching else []
        if run and all(words.issuperset(pair.source) for pair in run):
            outside -= set(run)
            if change := edit(run):
                (kept if _REPLACEMENT.fullmatch(change.replacement) else dropped).append(change)

    if sum(distance(source, target, pair) for pair in outside) > len("".join(source)) / 2:
        return None
    dropped += filter(None, (edit([pair]) for pair in pairs if pair in outside))
    return Filtered(kept, sorted(dropped, key=lambda each: each.start))


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    parts, done = [], 0
    for edit in edits:
        parts += [text[done : edit.start], edit.replacement]
        done = edit.end
    return "".join([*parts, text[done:]])
