"""Makes training pairs from clean Russian, by the slips of people who type fast or by ear."""

import random
from collections.abc import Callable, Iterable, Iterator

import regex

from gemma_ru_coreml.runtime.dictionary import unknown_words

# A word of four letters or more, and the one after it. Neither is part of a hyphenated one.
_WORD = regex.compile(r"(?<![\w-])[А-ЯЁа-яё][а-яё]{3,}+(?: [а-яё]++)?(?![\w-])")
_KEYBOARD = ("йцукенгшщзхъ", "фывапролджэ", "ячсмитьбю")
_BY_EAR = (
    *(("о", "а"), ("е", "и"), ("е", "я"), ("и", "ы"), ("е", "э"), ("ё", "о"), ("ъ", "ь")),
    *(("б", "п"), ("в", "ф"), ("г", "к"), ("д", "т"), ("ж", "ш"), ("з", "с"), ("ш", "щ")),
    *(("тся", "ца"), ("ться", "цца"), ("ого", "ово"), ("его", "ево"), ("сч", "щ"), ("чт", "шт")),
    *(("стн", "сн"), ("здн", "зн"), ("нн", "н"), ("сс", "с"), ("ть", "т"), ("шь", "ш")),
)
_LEFT_CLEAN = 0.1  # a dictionary flags names too, and the model must learn to leave them
_JOINED = 0.1
_TRIES = 8

_Slip = Callable[[str, random.Random], str]


def make_pairs(sentences: Iterable[str], seed: int) -> Iterator[tuple[str, str]]:
    """Each sentence as it might be typed, and as it was. One with no Russian word is left out."""
    rng = random.Random(seed)
    for sentence in sentences:
        words = [word for word in _WORD.finditer(sentence) if not _is_flagged(word[0])]
        typed, count = sentence, 0 if rng.random() < _LEFT_CLEAN else rng.choice((1, 1, 2))
        for word in sorted(rng.sample(words, min(count, len(words))), key=lambda w: -w.start()):
            typed = typed[: word.start()] + _mangle(word[0], rng) + typed[word.end() :]
        if words:
            yield typed, sentence


def _mangle(words: str, rng: random.Random) -> str:
    """A typo that the dictionary flags, since the model is only ever asked about those."""
    first, space, second = words.partition(" ")
    if second and rng.random() < _JOINED:
        first, space, second = first + second, "", ""
    elif second and len(second) > 3 and rng.random() < 0.5:
        return first + space + _mangle(second, rng)
    for _ in range(_TRIES):
        typed = first.lower()
        for slip in rng.choices(_SLIPS, k=rng.randint(1, 1 + len(first) // 6)):
            typed = slip(typed, rng)
        if _is_flagged(typed := typed.capitalize() if first.istitle() else typed):
            return typed + space + second
    return words


def _is_flagged(text: str) -> bool:
    return any(unknown_words(text))


def _drop(word: str, rng: random.Random) -> str:
    at = rng.randrange(len(word))
    return word[:at] + word[at + 1 :]


def _repeat(word: str, rng: random.Random) -> str:
    at = rng.randrange(len(word))
    return word[: at + 1] + word[at:]


def _swap(word: str, rng: random.Random) -> str:
    at = rng.randrange(len(word) - 1)
    return word[:at] + word[at + 1] + word[at] + word[at + 2 :]


def _miss_key(word: str, rng: random.Random) -> str:
    pairs = [(row[i], row[i + 1]) for row in _KEYBOARD for i in range(len(row) - 1)]
    return _confuse(word, pairs, rng)


def _spell_by_ear(word: str, rng: random.Random) -> str:
    return _confuse(word, _BY_EAR, rng)


def _confuse(word: str, pairs: Iterable[tuple[str, str]], rng: random.Random) -> str:
    """Write one of a pair for the other, at one place."""
    spellings = [
        word[: found.start()] + new + word[found.end() :]
        for pair in pairs
        for old, new in (pair, pair[::-1])
        for found in regex.finditer(old, word)
    ]
    return rng.choice(spellings or [word])


_SLIPS: tuple[_Slip, ...] = (_drop, _drop, _repeat, _swap, _miss_key, *[_spell_by_ear] * 3)
