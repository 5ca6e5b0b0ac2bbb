"""From text as people paste it to the words that are to be spoken."""

import unicodedata
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import regex

from mlprogram import InputError

if TYPE_CHECKING:
    from markdown_it.token import Token

MAX_CHARACTERS = 1_000_000
"""Some twenty hours of speech."""

_LINE_BREAK = regex.compile(r"\r\n?|[\v\f\x85\u2028\u2029]")
# Terminal colours, then control and format characters. The two joiners shape words in some scripts.
_INVISIBLE = regex.compile(r"\x1b\[[\d;]*+[A-Za-z]|(?![\n\t\u200c\u200d])[\p{Cc}\p{Cf}]")
_PRODUCT = regex.compile(r"(?<=\d)\*(?=\d)")  # 2*3*4 is not emphasis
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}、。，！？ー]"
_WRAP_WITHOUT_SPACE = regex.compile(rf"(?<={_UNSPACED})\n(?={_UNSPACED})")
_HALF_WIDTH_KANA = regex.compile(r"[\uff61-\uff9f]+")
_LANGUAGE = regex.compile(r"[a-z0-9+#-]*")
_TASK_BOX = regex.compile(r"^\[[ xX]\] ")


def to_plain_text(text: str) -> str:
    """NFC, without Markdown or control characters. Each paragraph, heading or item is one line."""
    from markdown_it import MarkdownIt

    if len(text) > MAX_CHARACTERS:
        raise InputError(
            f"Expected at most {MAX_CHARACTERS:,} characters, found {len(text):,}. Split the text."
        )
    if regex.search(r"\p{Cs}", text):
        raise InputError("The text is not valid Unicode. Pass it as UTF-8.")
    text = _PRODUCT.sub(r"\\*", _INVISIBLE.sub("", _LINE_BREAK.sub("\n", text)))
    text = _HALF_WIDTH_KANA.sub(lambda run: unicodedata.normalize("NFKC", run[0]), text)
    # These two rules would take indented prose for code, and swallow a line like "[Ann]: Hello".
    parser = MarkdownIt("js-default").disable(["code", "reference"])
    blocks = (_INVISIBLE.sub("", block) for block in _blocks(parser.parse(text)))
    lines = (" ".join(_WRAP_WITHOUT_SPACE.sub("", block).split()) for block in blocks)
    return unicodedata.normalize("NFC", "\n".join(filter(None, lines)))


def is_speakable(text: str) -> bool:
    return any(character.isalnum() for character in text)


def require_speakable(text: str) -> str:
    if not is_speakable(text):
        raise InputError("There is nothing to speak: the text has no letter or digit.")
    return text


def _blocks(tokens: Sequence["Token"]) -> Iterator[str]:
    items = sum(token.type == "list_item_open" and bool(token.info) for token in tokens)
    for token in tokens:
        if token.type == "inline":
            yield _TASK_BOX.sub("", _words(token))
        elif token.type == "fence":
            if not _LANGUAGE.fullmatch(token.info.strip()):  # "~~~ The End ~~~" is prose
                yield token.info.strip("~ ")
            yield from token.content.splitlines()
        elif token.type == "list_item_open" and token.info and (items == 1 or len(token.info) > 2):
            yield token.info + token.markup  # "1984. A cold year." is no list


def _words(token: "Token") -> str:
    if token.type in ("softbreak", "hardbreak"):
        return "\n"
    return token.content if token.children is None else "".join(map(_words, token.children))
