"""The words of a text, and which words of a corrected text stand for which."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import regex
from rapidfuzz.distance import Indel, Levenshtein

from coreml_model_kit.runtime import Span, compose

# A soft hyphen is invisible, so it does not end a word. A visible hyphen does.
WORD = regex.compile(r"[\p{L}\p{N}][\p{L}\p{M}\p{N}]*+(?:\xad[\p{L}\p{M}\p{N}]++)*+")

_SOFT_HYPHEN_AND_STRESS = str.maketrans({"\xad": None, "\u0300": None, "\u0301": None})
# The (typed, corrected) word counts that a pair may have. A number in words can take eight.
_SHAPES = ((1, 1), (1, 0), (0, 1), *((1, n) for n in range(2, 9)), (2, 1), (3, 1))
_EXTRA_WORD = 1.25  # a little over one letter, so that a word added nearby is not taken for a split


class Pair(NamedTuple):
    """Indices of words. One side is empty for a word that was added or left out."""

    source: range
    target: range


def find_words(text: str) -> list[Span]:
    return [Span(*word.span()) for word in WORD.finditer(text)]


def plain(word: str) -> str:
    """As a dictionary would list it."""
    return compose(word).translate(_SOFT_HYPHEN_AND_STRESS).lower()


def fold(word: str) -> str:
    """Equal for words that a reader would call the same: ё is optional in Russian."""
    return plain(word).replace("ё", "е")


def align(source: Sequence[str], target: Sequence[str]) -> list[Pair]:
    """Pairs that cover both lists in order: equal words first, the rest by their letters."""
    pairs: list[Pair] = []
    i = j = 0
    for same in Indel.editops(source, target).as_matching_blocks():  # the last one is empty
        pairs += _align_letters(source, target, range(i, same.a), range(j, same.b))
        i, j = same.a + same.size, same.b + same.size
        equal = zip(range(same.a, i), range(same.b, j), strict=True)
        pairs += [Pair(range(a, a + 1), range(b, b + 1)) for a, b in equal]
    return pairs


def distance(source: Sequence[str], target: Sequence[str], pair: Pair) -> int:
    """In letters, spaces aside."""
    old, new = pair
    return Levenshtein.distance(
        "".join(source[old.start : old.stop]), "".join(target[new.start : new.stop])
    )


def _align_letters(
    source: Sequence[str], target: Sequence[str], old: range, new: range
) -> list[Pair]:
    """The cheapest pairs for a stretch in which no word is the same."""
    best: dict[tuple[int, int], tuple[float, Pair | None]] = {(old.start, new.start): (0, None)}

    def ways_to(i: int, j: int) -> Iterator[tuple[float, Pair]]:
        for a, b in _SHAPES:
            if before := best.get((i - a, j - b)):
                pair = Pair(range(i - a, i), range(j - b, j))
                extra = _EXTRA_WORD * (max(a, b) - 1)
                yield before[0] + distance(source, target, pair) + extra, pair

    for i in range(old.start, old.stop + 1):
        for j in range(new.start, new.stop + 1):
            if (i, j) not in best:
                best[i, j] = min(ways_to(i, j), key=lambda way: way[0])

    pairs, (_, last) = [], best[old.stop, new.stop]
    while last is not None:
        pairs.append(last)
        _, last = best[last.source.start, last.target.start]
    return pairs[::-1]
