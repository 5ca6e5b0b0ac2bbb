"""The languages and the voice descriptions that the model was trained on.

The lists are those of k2-fsa/OmniVoice 0.2.1 (Xiaomi Corp., Apache-2.0).
"""

import difflib
import functools
import re
import unicodedata
from collections.abc import Iterable
from importlib import resources

from mlprogram import InputError

HAN = "[\u4e00-\u9fff]"

# Each choice in English and in Chinese. Accents have only the first, and dialects the second.
_TRAITS = {
    "gender": [("male", "男"), ("female", "女")],
    "age": [
        ("child", "儿童"),
        ("teenager", "少年"),
        ("young adult", "青年"),
        ("middle-aged", "中年"),
        ("elderly", "老年"),
    ],
    "pitch": [
        ("very low pitch", "极低音调"),
        ("low pitch", "低音调"),
        ("moderate pitch", "中音调"),
        ("high pitch", "高音调"),
        ("very high pitch", "极高音调"),
    ],
    "style": [("whisper", "耳语")],
    "accent": [
        (f"{name} accent",) * 2
        for name in (
            *("american", "australian", "british", "canadian", "chinese"),
            *("indian", "japanese", "korean", "portuguese", "russian"),
        )
    ],
    "dialect": [
        (f"{place}话",) * 2
        for place in (
            *("东北", "云南", "四川", "宁夏", "桂林", "河南"),
            *("济南", "甘肃", "石家庄", "贵州", "陕西", "青岛"),
        )
    ],
}
_ITEMS = {
    word: (trait, words)
    for trait, choices in _TRAITS.items()
    for words in choices
    for word in words
}


def resolve_instruct(instruct: str | None, text: str) -> str | None:
    """As the prompt has it: in Chinese for a dialect, or for Chinese text without an accent."""
    chosen: dict[str, tuple[str, ...]] = {}
    for item in filter(None, map(str.strip, re.split("[,，]", (instruct or "").lower()))):
        if item not in _ITEMS:
            known = (f"{name}: {', '.join(w[0] for w in each)}" for name, each in _TRAITS.items())
            raise InputError(
                f"--instruct: unknown item {item[:40]!r}.{suggest(item, _ITEMS)} "
                f"Give at most one of each of these, between commas. {'. '.join(known)}."
            )
        trait, words = _ITEMS[item]
        if trait in chosen:
            raise InputError(
                f"--instruct: expected one {trait}, found {chosen[trait][0]!r} and {words[0]!r}."
            )
        chosen[trait] = words
    if "accent" in chosen and "dialect" in chosen:
        raise InputError("--instruct: an accent is for English, a dialect for Chinese. Give one.")
    if "dialect" in chosen or ("accent" not in chosen and re.search(HAN, text)):
        return "，".join(words[1] for words in chosen.values()) or None
    return ", ".join(words[0] for words in chosen.values()) or None


def resolve_language(language: str | None) -> str | None:
    """The id for an id or an English name."""
    key = unicodedata.normalize("NFC", language or "").strip().lower()
    if key in ("", "none"):
        return None
    names = languages()
    known = {name: id for id, name in names.items()} | {id: id for id in names}
    if key in known:
        return known[key]
    # "pt-BR" is near "pt", and "ar" nearest to "standard arabic".
    word = re.split("[-_ ]", key)[0]
    near = [word] if word in known else [name for name in known if f" {word}" in f" {name}"]
    near += difflib.get_close_matches(key[:40], known)
    ids = sorted(
        dict.fromkeys(known[each] for each in near), key=lambda id: "standard" not in names[id]
    )
    hint = f" Near matches: {', '.join(f'{id} ({names[id]})' for id in ids[:5])}." if ids else ""
    raise InputError(
        f"--language: expected one of {len(names)} ids or English names, found {key[:40]!r}.{hint}"
    )


@functools.cache
def languages() -> dict[str, str]:
    """Each id's English name."""
    text = resources.files(__package__).joinpath("languages.txt").read_text("utf-8")
    rows = (line.partition(" ") for line in text.splitlines() if not line.startswith("#"))
    return {id: name for id, _, name in rows}


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, if anything is near."""
    near = difflib.get_close_matches(word[:40].lower(), list(known), cutoff=0.5)
    return f" Near matches: {', '.join(near)}." if near else ""
