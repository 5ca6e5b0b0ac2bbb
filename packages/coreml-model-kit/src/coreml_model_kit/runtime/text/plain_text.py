"""From text as people paste it to the words that are to be spoken."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import regex

from bundle_spec.text_files import read_text
from coreml_model_kit.runtime.text.markdown import remove_markdown
from mlprogram import InputError

MAX_CHARACTERS = 1_000_000
"""Some twenty hours of speech."""

_LINE_BREAK = regex.compile(r"\r\n?|[\v\f\x1c-\x1f\x85\u2028\u2029]")
# Terminal colours, then control and format characters. The two joiners shape words in some scripts.
_INVISIBLE = regex.compile(r"\x1b\[[\d;]*+[A-Za-z]|(?![\n\t\u200c\u200d])[\p{Cc}\p{Cf}]")
_MANY_MARKS = regex.compile(r"\p{M}{30}")  # Unicode's own limit, in its Stream-Safe Text Format
_HALF_WIDTH_KANA = regex.compile(r"[\uff61-\uff9f]+")


def to_plain_text(text: str, *, keep_short_lines: bool = False) -> str:
    """NFC, without Markdown or control characters. Each paragraph, heading or item is one line.

    With `keep_short_lines`, so is a line of a paragraph that does not look wrapped.
    """
    if len(text) > MAX_CHARACTERS:
        raise InputError(
            f"Expected at most {MAX_CHARACTERS:,} characters, found {len(text):,}. Split the text."
        )
    if regex.search(r"\p{Cs}", text):
        raise InputError("The text is not valid Unicode. Pass it as UTF-8.")
    text = _INVISIBLE.sub("", _LINE_BREAK.sub("\n", text))
    text = _HALF_WIDTH_KANA.sub(lambda run: unicodedata.normalize("NFKC", run[0]), text)
    blocks = remove_markdown(text, keep_short_lines=keep_short_lines)
    lines = (" ".join(_INVISIBLE.sub("", block).split()) for block in blocks)  # as in &shy;
    return compose("\n".join(filter(None, lines)))


def compose(text: str) -> str:
    """NFC, in linear time. Python sorts a run of marks in quadratic time, so a long one is cut."""
    cuts = [0, *(run.end() for run in _MANY_MARKS.finditer(text)), len(text)]
    return "".join(unicodedata.normalize("NFC", text[start:end]) for start, end in pairwise(cuts))


def is_speakable(text: str) -> bool:
    return any(character.isalnum() for character in text)


def require_speakable(text: str) -> str:
    if not is_speakable(text):
        raise InputError("There is nothing to speak: the text has no letter or digit.")
    return text


def read_prose(path: Path, encoding: str | None = None, likely: Sequence[str] = ()) -> str:
    """A file, or stdin for "-", in NFC and with plain newlines."""
    text = read_text(path, encoding=encoding, likely=likely)
    return compose(re.sub(r"\r\n?", "\n", text).rstrip("\n"))
