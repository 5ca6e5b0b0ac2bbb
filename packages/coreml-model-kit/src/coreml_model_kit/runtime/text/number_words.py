"""Number words in English and Chinese, and a check that a normaliser read a number right."""

import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Literal

import regex

Language = Literal["en", "zh"]
Words = tuple[str, ...]

MONTHS = "january february march april may june july august september october november december"

_SMALL = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen"),
    "nineteen",
)
_TENS = dict(
    enumerate(("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"), 2)
)
_SCALES = {10**12: "trillion", 10**9: "billion", 10**6: "million", 1000: "thousand", 100: "hundred"}
_IRREGULAR = {"one": "first", "two": "second", "three": "third", "five": "fifth"}
_IRREGULAR |= {"eight": "eighth", "nine": "ninth", "twelve": "twelfth"}
_HAN_DIGITS = "零一二三四五六七八九"
_HAN_SCALES = {10**8: "亿", 10**4: "万", 1000: "千", 100: "百", 10: "十"}
_MOST_DIGITS = 15

_NUMBER = regex.compile(r"((?<![\d.])[1-9]\d{0,2}(?:,\d{3})++(?!\d)|\d++)", regex.ASCII)
_ONE_DECIMAL = regex.compile(r"[^.]*\.0*[1-9][^.]*\.?")
_DATE = regex.compile(rf"{MONTHS.replace(' ', '|')}|月")


def cardinal(digits: str, language: Language) -> str:
    """As an amount. A code such as 007, and what is too long to be an amount, go digit by digit."""
    if len(digits) > _MOST_DIGITS or digits.startswith("0"):
        return one_by_one(digits, language)
    if language == "en":
        return _english(int(digits))
    return regex.sub("^一十", "十", _chinese(int(digits)))


def one_by_one(digits: str, language: Language) -> str:
    if language == "en":
        return " ".join(_SMALL[int(digit)] for digit in digits)
    return "".join(_HAN_DIGITS[int(digit)] for digit in digits)


def ordinal(words: str) -> str:
    *rest, last = words.split()
    return " ".join([*rest, _IRREGULAR.get(last) or regex.sub("y$", "ie", last) + "th"])


def plural(words: str) -> str:
    return regex.sub("y$", "ie", words) + "s"


def with_slash(fraction: str) -> str:
    """½ as 1/2."""
    return unicodedata.normalize("NFKC", fraction).replace("\u2044", "/")


def says_the_same(written: str, spoken: str, language: Language) -> bool:
    """Whether `spoken` has each number of `written`, with its sign and point, and no other."""
    if regex.match(r"-\d", written) and not regex.search("negative|minus|负|零下", spoken):
        return False
    if _ONE_DECIMAL.fullmatch(written) and not regex.search("point|点", spoken):
        return False
    if regex.search(r"\d\.\d", written) and regex.search(r"[a-z]{3}\.[a-z]", spoken):
        return False  # a point that was left between two words
    if "k" in written.lower():
        spoken = regex.sub("千(?=[克米瓦卡赫焦帕伏])", "", spoken)  # kilo
    numbers, heard = list(_readings(written, language)), _number_words(spoken, language)
    if regex.search("(?<!百)分之", spoken):
        numbers.reverse()  # the denominator comes first
    is_date = len(numbers) <= 3 and _DATE.search(spoken)
    orders = itertools.permutations(numbers) if is_date else [numbers]
    return any(_matches_in_order(order, heard) for order in orders)


def _english(number: int) -> str:
    if number < 20:
        return _SMALL[number]
    if number < 100:
        head, rest = _TENS[number // 10], number % 10
    else:
        scale = next(scale for scale in _SCALES if scale <= number)
        head, rest = f"{_english(number // scale)} {_SCALES[scale]}", number % scale
    return f"{head} {_english(rest)}" if rest else head


def _chinese(number: int) -> str:
    if number < 10:
        return _HAN_DIGITS[number]
    scale = next(scale for scale in _HAN_SCALES if scale <= number)
    head, rest = _chinese(number // scale) + _HAN_SCALES[scale], number % scale
    if not rest:
        return head
    gap = "零" if rest < scale // 10 else ""
    return head + gap + _chinese(rest)


_CARDINALS = [*_SMALL, *_TENS.values(), *_SCALES.values()]
_PLAIN_FORM = {
    **{form: word for word in _CARDINALS for form in (word, ordinal(word))},
    **{plural(form): word for word in _CARDINALS for form in (word, ordinal(word))},
    **{month[:n]: _SMALL[i] for i, month in enumerate(MONTHS.split(), 1) for n in (3, None)},
    "sept": "nine",
    "oh": "zero",
    "o": "zero",
    "half": "two",
    "halves": "two",
    "quarter": "four",
    "quarters": "four",
}


def _number_words(text: str, language: Language) -> Words:
    """Only its number words, each in its plain form."""
    if language == "zh":
        text = text.replace("百分之", "").translate(str.maketrans("两幺〇", "二一零"))
        text = regex.sub("一(?=十)", "", text)
        return tuple(regex.findall(f"[{_HAN_DIGITS}十百千万亿]", text))
    text = regex.sub(r"\ba(?= half| quarter)", "one", text.lower())
    text = regex.sub(r"\bseconds\b|(?<=per |\bone )second\b", "", text)  # the unit
    words = regex.findall(r"[a-z']+", text)
    return tuple(_PLAIN_FORM[word] for word in words if word in _PLAIN_FORM)


def _readings(written: str, language: Language) -> Iterator[set[Words]]:
    """For each number, in digits or already in words, the ways to say it."""
    written = regex.sub(r"[¼-¾⅐-⅞]", lambda sign: " " + with_slash(sign[0]), written)
    pieces = _NUMBER.split(written)
    for index, piece in enumerate(pieces):
        if index % 2:
            forms = _forms(piece, pieces[index - 1][-1:], language)
            yield {_number_words(form, language) for form in forms}
        elif words := _number_words(piece, language):
            yield {words}


def _forms(number: str, before: str, language: Language) -> Iterator[str]:
    digits = number.replace(",", "")
    if "," not in number:
        yield one_by_one(digits, language)
    if before == ".":
        yield one_by_one(digits.rstrip("0"), language)
        return
    yield cardinal(digits.lstrip("0") or "0", language)
    if before == ":" and not digits.strip("0"):
        yield ""  # on the hour
    if len(number) == 4 and language == "en":  # as a year
        rest = "hundred" if digits.endswith("00") else cardinal(digits[2:], language)
        yield f"{cardinal(digits[:2], language)} {rest}"


def _matches_in_order(numbers: Sequence[set[Words]], heard: Words) -> bool:
    """Whether `heard` is exactly one form of each number, in order."""
    rests = {heard}
    for forms in numbers:
        rests = {rest[len(f) :] for rest in rests for f in forms if rest[: len(f)] == f}
    return () in rests
