"""A Russian text file, which can be written back in the very bytes that it came in."""

import codecs
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from bundle_spec.errors import FileError
from bundle_spec.textfile import decode, read_bytes

LEGACY = "cp1251"

_MARK = "\ufeff"
_MARKED = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")
_OTHER_LEGACY = ("koi8-r", "cp866")
_COMMON_LETTERS = re.compile("[оеаинтср]", re.IGNORECASE)
_RUSSIAN_RUN = re.compile("[а-яё]{3}", re.IGNORECASE)
_SAMPLE = 2**16
_LONGEST_LINE = 5000  # aligning two lines that have nothing in common takes quadratic time


@dataclass(frozen=True)
class Document:
    """`text` is without the byte order mark, and has its line ends as they were."""

    text: str
    encoding: str = "utf-8"
    has_mark: bool = False

    @property
    def normalized(self) -> str:
        return unicodedata.normalize("NFC", self.text.replace("\r\n", "\n").replace("\r", "\n"))

    def encode(self, text: str) -> bytes:
        """Another text, in this document's form."""
        try:
            return (_MARK * self.has_mark + text).encode(self.encoding)
        except UnicodeEncodeError as error:
            raise FileError(
                f"The result holds {text[error.start]!r}, which {self.encoding} lacks. "
                "Save the file as UTF-8, or use --json."
            ) from error


def read_document(path: Path, encoding: str | None = None) -> Document:
    """A file, or stdin if `path` is "-". By default: as its mark says, UTF-8 or Windows-1251."""
    data, where = read_bytes(path), "stdin" if str(path) == "-" else str(path)
    marked = next((name for name in _MARKED if data.startswith(_MARK.encode(name))), None)
    if encoding is not None and marked is None:
        return _decode_as(data, where, encoding)
    text = decode(data, where, legacy=[LEGACY])
    if marked or text.encode() == data:
        return Document(text, marked or "utf-8", has_mark=marked is not None)

    # Nearly any bytes are valid Windows-1251, so it has to read as Russian too.
    sample = data[:_SAMPLE]
    if _RUSSIAN_RUN.search(data.decode(errors="replace")):
        decode(data, where)  # damaged UTF-8: this names the line
    for other in _OTHER_LEGACY:
        if _plausibility(sample, other) > 1.3 * _plausibility(sample, LEGACY) + 2:
            raise FileError(f"{where}: this looks like {other}. Save the file as UTF-8.")
    return Document(text, LEGACY)


def read_pairs(sources: Path, corrections: Path) -> list[tuple[str, str]]:
    """Each typed line with its correction. A line that is blank in both files is left out."""
    typed, corrected = (
        read_document(path).normalized.rstrip().split("\n") for path in (sources, corrections)
    )
    if len(typed) != len(corrected):
        raise FileError(
            f"Expected a correction for each line: {sources} has {len(typed)} lines, "
            f"and {corrections} has {len(corrected)}."
        )
    pairs = [(a.strip(), b.strip()) for a, b in zip(typed, corrected, strict=True)]
    for number, (a, b) in enumerate(pairs, 1):
        if (longest := max(len(a), len(b))) > _LONGEST_LINE:
            raise FileError(
                f"{sources if len(a) == longest else corrections}, line {number}: expected at most "
                f"{_LONGEST_LINE:,} characters, found {longest:,}. Put one sentence on each line."
            )
        # A correction without punctuation is rightly blank for a line that has nothing else.
        if not (a and b) and any(character.isalnum() for character in a + b):
            raise FileError(f"{corrections if a else sources}, line {number}: only it is blank.")
    if not (pairs := [pair for pair in pairs if all(pair)]):
        raise FileError(f"{sources}: it holds no text.")
    return pairs


def _decode_as(data: bytes, where: str, encoding: str) -> Document:
    try:
        document = Document(data.decode(encoding), codecs.lookup(encoding).name)
    except (LookupError, UnicodeError) as error:
        raise FileError(f"{where}: cannot be read as {encoding} ({error}).") from error
    if document.encode(document.text) != data:
        raise FileError(f"{where}: {encoding} would not give its bytes back. Name the byte order.")
    return document


def _plausibility(data: bytes, encoding: str) -> int:
    return len(_COMMON_LETTERS.findall(data.decode(encoding, "replace")))
