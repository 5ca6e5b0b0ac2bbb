"""The default flagger: words that were meant to be Russian, and that a dictionary lacks."""

from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any

import regex

from coreml_model_kit.runtime import Span, compose
from gemma_ru_coreml.runtime.words import WORD, plain

_COMPOUND = regex.compile(rf"{WORD.pattern}(?:-{WORD.pattern})*+")
# Typesetters' hyphens. Each is one code point, as "-" is, so offsets do not move.
_HYPHENS = str.maketrans(dict.fromkeys("\u2010\u2011\u2012\ufe63\uff0d", "-"))
_STUTTER = regex.compile(r"^(?:([а-яё]{1,3})-(?=\1))++")  # х-хорошо, по-по-почему
_DRAWN_OUT = regex.compile(r"([а-яё])(?:-\1)++")  # о-о-очень, да-а-а
_NOT_PROSE = regex.compile(r"://|www\.|[@#_\\]|/.*/|\.(?:[a-z]{2,}|рф|рус)\b", regex.IGNORECASE)

_RUSSIAN = regex.compile(r"[а-яё]{2,}+|[а-яё]++(?:-[а-яё]++)++")
_RUSSIAN_LETTER = regex.compile(r"[а-яё]")
_LATIN_OR_GREEK = regex.compile(r"[\p{Latin}\p{Greek}]")
_BORROWED = regex.compile(r"\p{Latin}{2,}+[а-яё]++")  # iPhoneом, SMSка
_ENDING = regex.compile(r"[а-яё]{1,4}")  # 5-ый, SMS-ками
_DIGIT_INSIDE = regex.compile(r"[а-яё]++\d[а-яё]++")
_DIGIT = regex.compile(r"\d")

# Fonts lack stressed Russian vowels, so careful writers borrow Latin ones: бóльшая.
_STRESSED = str.maketrans("áéóýÁÉÓÝѐѝ", "аеоуАЕОУеи")
# Latin, Greek, Ukrainian and Belarusian letters and digits, by the Russian ones they stand in for.
_LOOKALIKES = str.maketrans(
    "aceëkopxyABCEËHKMOPTXYοκρΑΒΕΗΚΜΟΡΤΧіІєЄў0346",
    "асеёкорхуАВСЕЁНКМОРТХУокрАВЕНКМОРТХиИеЕуозчб",
)
_MIN_LOOKALIKE_LENGTH = 4  # Ту4 and він would spell Russian words too


def unknown_words(text: str) -> Iterator[Span]:
    """Abbreviations, addresses and foreign words are left alone."""
    text = text.translate(_HYPHENS)
    for stretch in regex.finditer(r"\S+", text):
        if _NOT_PROSE.search(stretch[0]):
            continue
        for compound in _COMPOUND.finditer(text, *stretch.span()):
            # по-моему is judged as a whole, and IT-компания part by part.
            is_whole = "-" not in compound[0] or _RUSSIAN.fullmatch(plain(compound[0]))
            for word in [compound] if is_whole else WORD.finditer(text, *compound.span()):
                if (is_whole or not _ENDING.fullmatch(word[0])) and _is_mangled(word[0]):
                    yield Span(*word.span())


@lru_cache(maxsize=2**16)
def _is_mangled(typed: str) -> bool:
    typed = compose(typed).translate(_STRESSED)
    word = plain(typed)
    if _RUSSIAN.fullmatch(word):
        spellings = (word, _STUTTER.sub("", word), _DRAWN_OUT.sub(r"\1", word))
        return not typed.isupper() and not any(
            len(each) < 2 or _is_known(each) for each in spellings
        )
    if not _RUSSIAN_LETTER.search(word):
        return False
    has_lookalikes = _is_known(plain(typed.translate(_LOOKALIKES)))
    if _LATIN_OR_GREEK.search(word) and not _DIGIT.search(word):
        return has_lookalikes or not (typed.isupper() or _BORROWED.fullmatch(word))
    if typed.isupper():
        return False
    is_amount = _is_known(word.lstrip("0123456789"))  # 3раза is not зраза
    is_long = len(word) >= _MIN_LOOKALIKE_LENGTH
    return is_long and not is_amount and bool(has_lookalikes or _DIGIT_INSIDE.fullmatch(word))


def _is_known(word: str) -> bool:
    if not _RUSSIAN.fullmatch(word):
        return False
    is_listed = _dictionary().word_is_known
    return is_listed(word) or all(map(is_listed, word.split("-")))


@cache
def _dictionary() -> Any:
    import pymorphy3

    return pymorphy3.MorphAnalyzer()
