"""Spells out numbers, dates, times, money and units, in English and Chinese.

`wetext` reads each phrase that has a digit, and sees nothing else. It fails on some phrases and
misreads others, so a reading counts only if it has the numbers that were written.
"""

import itertools
import logging
import unicodedata
from functools import lru_cache
from typing import cast, get_args

import regex
from rapidfuzz.distance import Postfix

from coreml_model_kit.runtime.text import number_words
from coreml_model_kit.runtime.text.number_words import Language, cardinal, one_by_one
from coreml_model_kit.runtime.text.sentences import split_sentences

_MONTH = "|".join(f"{m[:3].title()}(?:{m[3:]}|\\.)?" for m in number_words.MONTHS.split())
_MONTH = rf"(?:Sept\.?|{_MONTH})(?!\p{{L}})"
_SIGN = r"[\p{Latin}0-9¼-¾⅐-⅞²³\p{Sc}%°℃#+/:.,*×~-]"
_FIGURE = rf"(?<!{_SIGN})(?={_SIGN}*?[0-9¼-¾⅐-⅞]){_SIGN}+(?<![.,:])"
_DAY, _YEAR = r"[0-9]{1,2}(?:st|nd|rd|th)?\b", r"[12][0-9]{3}\b"
_ALONE = r"(?![-+/:.,*]?[0-9%])"
_UNIT = r"[ap]\.m\.|°?[A-Za-z]++(?:/[a-z]++|[²³])?+(?![\w'’]|[-+/:.,]\w)"
_PHRASES = {
    "en": regex.compile(
        rf"(?<!{_SIGN})(?:{_MONTH} (?:{_DAY}(?:,? {_YEAR})?|{_YEAR})"
        rf"|{_DAY} {_MONTH}(?:,? {_YEAR})?(?! [0-9])|[0-9]++ [0-9]/[0-9]++){_ALONE}"
        rf"|{_FIGURE}(?: (?!{_MONTH})(?:{_UNIT}))?"
    ),
    "zh": regex.compile(rf"第?{_FIGURE}(?: (?:{_UNIT})| ?\p{{Han}}{{1,4}}(?<!第))?"),
}
_LONGEST_PHRASE = 80

PHRASE = regex.compile(rf"(?:{_PHRASES['en'].pattern})\p{{Han}}?")
"""What is read as one, such as "March 4, 2026", and so should not be cut."""

_DIGIT = regex.compile(r"[\p{Nd}\p{No}]")
_WIDE_FIGURE = regex.compile(r"[０-９％]|(?<=\d)[．：](?=\d)")
_AMOUNT = regex.compile(
    r"(?P<minus>(?<![\p{Latin}0-9%-])-)?"
    r"(?P<whole>[1-9][0-9]{0,2}(?:,[0-9]{3})++(?![0-9])|[0-9]++|(?<![\w.])(?=\.[0-9]))"
    r"(?P<decimals>(?:\.[0-9]++)*+)(?P<ending>(?:st|nd|rd|th)\b|%)?"
)
_THOUSANDS_COMMA = regex.compile(r"(?<![0-9.,])[1-9][0-9]{0,2}(?:,[0-9]{3})++(?![0-9])")
_OTHER_GROUPING = regex.compile(
    r"(?<![0-9.,]|[0-9] )[1-9][0-9]{0,2}(?:(?: [0-9]{3})++|(?:\.[0-9]{3}){2,}+)(?![0-9])"
)
_MIXED_FRACTION = regex.compile(r"(?<=[0-9])[¼-¾⅐-⅞]")
_SPOKEN_SIGN = regex.compile(r"^(?:[#+~](?=\p{Sc}?[0-9])|-(?=\p{Sc}))")
_SIGN_NAMES = {"#": "number ", "+": "plus ", "-": "negative ", "~": "about "}
_DECADE = regex.compile(r"(1[0-9]|20)([0-9]0)s\b")
# wetext would take these for a date, and metres for minutes.
_MISLEADING = regex.compile(r" (?:may|march|mar)$|(?<=[0-9]) ?m(?:/s)?$")
_DECIMAL = r"[0-9]++(?:,[0-9]{3})*+(?:\.[0-9]++)?+"
_SCALE = r"(?i:k|m|bn?| thousand| million| billion| trillion)\b"
_SCALE_NAMES = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion"}
_MONEY = regex.compile(rf"(?P<sign>\p{{Sc}})(?P<amount>{_DECIMAL})(?P<scale>{_SCALE})?")
_HUNDREDTHS = {"$": ("cent", "cents"), "€": ("cent", "cents"), "£": ("penny", "pence")}
_RANGE = regex.compile(
    rf"(?P<low>-?\p{{Sc}}?{_DECIMAL}(?:/[0-9]++|%|{_SCALE})?)(?P<dash>[~-])"
    rf"(?P<high>\p{{Sc}}?{_DECIMAL}(?![-~:.]?[0-9]).*)"
)
_RANGE_DASH = regex.compile(r"(?<=[0-9%kKM]) ?[–～〜] ?(?=\p{Sc}?[0-9])")
_YEARS = regex.compile(r"(?:1[0-9]|20)[0-9]{2}-(?:1[0-9]|20)[0-9]{2}\b")
_TELEPHONE = regex.compile(r"(?:[0-9]{3}-){1,2}[0-9]{3}[1-9]\b")
# Four digits before a plural count things, unless they are a recent year.
_COUNT = regex.compile(
    r"(?!19|20)[1-9][0-9]{3}(?= (?:people|children|(?:wo)?men|(?!this|thus|does)[a-z]{3,}s)$)"
)
# A number of years, which wetext would read digit by digit, as a date or a telephone number.
_CHINESE_YEARS = regex.compile(
    r"(?<![0-9.,])(?:[1-9][0-9]{2}(?=[多余周]?年)"
    r"|(?<=已有|长达|将近|超过|持续了)[1-9][0-9]{3}(?=年)|[3-9][0-9]{3}(?=年)"
    r"|[1-9][0-9]{3}(?=[多余周]年|年(?:的?历史|之久)))"
)
_BARE_THOUSAND = regex.compile(
    r"(?<!(?:one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|teen|ty|hundred) )"
    r"\bthousand\b"
)

_WORD = regex.compile(r"\p{Latin}{2,}+")
# Frequent in English, and rare in other languages.
_ENGLISH = regex.compile(
    r"\b(?:the|and|of|to|is|it|at|by|for|from|with|on|you|we|he|she|they|this|that|are|were|has"
    r"|have|had|not|or|be|my|his|our|your|what|how|(?-i:I))\b",
    regex.IGNORECASE,
)
# Frequent in German, French, Spanish, Italian, Portuguese or Dutch, and no words in English.
_FOREIGN = regex.compile(
    r"\b(?:der|das|und|ist|ein|eine|um|ich|nicht|le|les|est|une|des|du|je|et|el|los|las|es|una|que"
    r"|por|il|di|che|sono|alle|uma|em|os|het|een|ik|om)\b",
    regex.IGNORECASE,
)
_LEAST_SHARE = 0.1
_SAMPLE = 20_000  # characters that the language is judged by

_log = logging.getLogger(__name__)


class Speller:
    """Spells the numbers of one text, a piece at a time, and warns of digits that it must leave.

    Without a `language`, each sentence goes by its script. Matches of `keep` stay as they are.
    """

    def __init__(self, text: str, language: str | None = None, keep: str | None = None) -> None:
        self._language = language
        self._keep = regex.compile(f"({keep or '(?!)'})")
        self._has_warned = False

        sample = self._keep.sub(" ", text[:_SAMPLE])
        han, kana = _count(r"\p{Han}", sample), _count(r"[\p{Hiragana}\p{Katakana}]", sample)
        self._is_japanese = kana > _LEAST_SHARE * (han + kana)
        words = _WORD.findall(sample)
        is_unclear = len(words) > 2 and len(_ENGLISH.findall(sample)) < _LEAST_SHARE * len(words)
        has_accents = sum(not word.isascii() for word in words) > _LEAST_SHARE / 4 * len(words)
        self._is_foreign = is_unclear and (has_accents or bool(_FOREIGN.search(sample)))
        self._usual = self._language_of(sample, "en")

    def __call__(self, text: str) -> str:
        if not _DIGIT.search(text):
            return text
        starts = [0, *(span.start for span in split_sentences(text)[1:]), len(text)]
        # A full stop inside a match of `keep` does not end the sentence.
        kept = {at for match in self._keep.finditer(text) for at in range(*match.span())[1:]}
        cuts = itertools.pairwise(start for start in starts if start not in kept)
        return "".join(self._sentence(text[start:end]) for start, end in cuts)

    def _sentence(self, sentence: str) -> str:
        pieces = self._keep.split(sentence)
        language = self._language_of(" ".join(pieces[::2]), self._usual)
        for index in range(0, len(pieces), 2):
            if language in get_args(Language):
                pieces[index] = spell_numbers(pieces[index], cast("Language", language))
            if not self._has_warned and (digit := _DIGIT.search(pieces[index])):
                self._has_warned = True
                _log.warning(
                    "Cannot spell out the digits in %r: that is done for plain numbers in English "
                    "and Chinese. The model may misread them, so write them as words.",
                    pieces[index][max(digit.start() - 15, 0) : digit.end() + 15].strip(),
                )
        return "".join(pieces)

    def _language_of(self, text: str, default: str | None) -> str | None:
        """None stands for any language but English and Chinese."""
        if self._language is not None:
            return self._language
        if regex.search(r"[\p{Han}\p{Hiragana}\p{Katakana}]", text):
            return None if self._is_japanese else "zh"
        latin, letters = _count(r"\p{Latin}", text), _count(r"\p{L}", text)
        if not letters:
            return default
        return "en" if 2 * latin >= letters and not self._is_foreign else None


def is_one_phrase(text: str) -> bool:
    """Whether `text` is a single number phrase, which may be cut only once it is spelled."""
    phrase = PHRASE.search(text)
    if not phrase:
        return False
    return not any(map(str.isalnum, text[: phrase.start()] + text[phrase.end() :]))


def spell_numbers(text: str, language: Language) -> str:
    text = _WIDE_FIGURE.sub(lambda wide: unicodedata.normalize("NFKC", wide[0]), text)
    text = regex.sub(r"−(?=[0-9])", "-", text)
    text = _RANGE_DASH.sub("~", text)
    text = regex.sub(r"(?<=\b(?:about|around) )~", "", text)
    text = _OTHER_GROUPING.sub(_with_commas, text)
    text = _MIXED_FRACTION.sub(lambda part: " " + number_words.with_slash(part[0]), text)
    if language == "zh":
        text = _CHINESE_YEARS.sub(lambda years: cardinal(years[0], language), text)

    def spell(phrase: regex.Match[str]) -> str:
        is_short = len(phrase[0]) <= _LONGEST_PHRASE
        return _phrase(phrase[0], language) if is_short else _spell_each_number(phrase[0], language)

    return _PHRASES[language].sub(spell, text)


@lru_cache(maxsize=4096)
def _phrase(written: str, language: Language) -> str:
    if language == "zh":
        if written.startswith("第"):  # wetext would say 第两
            return _spell_each_number(written, language)
        written = _THOUSANDS_COMMA.sub(lambda number: number[0].replace(",", ""), written)
        written = _with_chinese_hyphens(written)
    elif sign := _SPOKEN_SIGN.match(written):
        return _SIGN_NAMES[sign[0]] + _phrase(written[1:], language)
    elif decade := _DECADE.match(written):  # wetext would take the s for seconds
        year = _phrase(decade[1] + decade[2], language)
        return number_words.plural(year) + _spell_each_number(written[decade.end() :], language)
    elif telephone := _TELEPHONE.match(written):
        groups = (one_by_one(group, language) for group in telephone[0].split("-"))
        return ", ".join(groups) + _spell_each_number(written[telephone.end() :], language)
    elif ends := _ends_of_range(written):
        return " to ".join(_phrase(end, language) for end in ends)
    elif (money := _MONEY.match(written)) and (words := _money(money)):
        rest = regex.sub(r"^/(?=[a-z])", " per ", written[money.end() :])
        return words + _spell_each_number(rest, language)
    elif count := _COUNT.match(written):
        return cardinal(count[0], language) + written[count.end() :]
    elif word := _MISLEADING.search(written):
        return f"{_phrase(written[: word.start()], language)} {word[0].strip()}"
    return _checked_reading(written, language) or _spell_each_number(written, language)


def _ends_of_range(written: str) -> tuple[str, str] | None:
    """A hyphen between whole numbers is left to wetext, since it may join the parts of a date."""
    if not (found := _RANGE.fullmatch(written)):
        return None
    low, high = found["low"], found["high"]
    is_whole = low.isdecimal() and regex.fullmatch(r"[0-9]++(?: .*)?", high)
    if found["dash"] == "-" and is_whole and not _YEARS.match(written):
        return None
    if regex.match(r"\p{Sc}", low) and high[0].isdecimal():  # $5-10 names its currency last
        return low[1:], low[0] + high
    return low, high


def _money(money: regex.Match[str]) -> str | None:
    """wetext puts the currency before "thousand", and reads cents as decimals."""
    sign, amount = money["sign"], money["amount"]
    whole, _, decimals = amount.partition(".")
    if scale := (money["scale"] or "").strip().lower():
        currency = (_checked_reading(f"{sign}2", "en") or "").partition("two ")[2]
        return f"{_count_of(amount)} {_SCALE_NAMES.get(scale, scale)} {currency or sign}"
    if len(decimals) != 2 or sign not in _HUNDREDTHS:
        return _checked_reading(money[0], "en")
    one, several = _HUNDREDTHS[sign]
    hundredths = ""
    if decimals != "00":
        unit = one if decimals == "01" else several
        hundredths = f"{cardinal(decimals.lstrip('0'), 'en')} {unit}"
    if hundredths and not whole.strip("0"):
        return hundredths
    units = _checked_reading(sign + whole, "en")
    return f"{units} and {hundredths}" if units and hundredths else units


def _count_of(amount: str) -> str:
    """An amount in words. wetext would read four digits as a year."""
    return _phrase(amount, "en") if len(amount) < 4 else _spell_each_number(amount, "en")


def _checked_reading(written: str, language: Language) -> str | None:
    # Imported late, since it loads every grammar.
    import wetext  # type: ignore[import-untyped]

    try:
        spoken: str = wetext.normalize(written, lang=language)
    except (AssertionError, IndexError, KeyError, RuntimeError, ValueError):  # from inside wetext
        return None
    if language == "en" and "thousand" not in written:
        spoken = _BARE_THOUSAND.sub("one thousand", spoken)  # wetext drops the "one" of 1,234
    # Ignore a suffix that both share: its Han numerals were not spelled from the digits.
    same = Postfix.similarity(written, spoken) if language == "zh" else 0
    is_right = number_words.says_the_same(
        written[: len(written) - same], spoken[: len(spoken) - same], language
    )
    return spoken if is_right and not regex.search("[0-9]", spoken) else None


def _spell_each_number(written: str, language: Language) -> str:
    """Each number by itself, with whatever stands between them left as it is."""
    minus, point = ("negative ", " point ") if language == "en" else ("负", "点")

    def spell(amount: regex.Match[str]) -> str:
        words = cardinal(amount["whole"].replace(",", "") or "0", language)
        for decimals in amount["decimals"].split(".")[1:]:
            words += point + one_by_one(decimals, language)
        if amount["ending"] == "%":
            words = f"{words} percent" if language == "en" else f"百分之{words}"
        elif amount["ending"]:
            words = number_words.ordinal(words) if language == "en" else words + amount["ending"]
        if amount["minus"]:
            words = minus + words
        if language == "zh":
            return words
        if written[amount.start() - 1 : amount.start()].isalnum():
            words = " " + words
        if written[amount.end() : amount.end() + 1].isalnum():
            words += " "
        return words

    return _AMOUNT.sub(spell, written)


def _with_commas(groups: regex.Match[str]) -> str:
    """1 000 and 1.000.000 are one number, as a group starts with 0. 100 200 may be two."""
    return regex.sub("[ .]", ",", groups[0]) if regex.search("[ .]0", groups[0]) else groups[0]


def _with_chinese_hyphens(written: str) -> str:
    """A hyphen that follows a letter, as in GPU-A100, is not a minus."""
    return regex.sub(r"(?<=\p{Latin})-|-(?=\p{Latin})", " ", written)


def _count(characters: str, text: str) -> int:
    return len(regex.findall(characters, text))
