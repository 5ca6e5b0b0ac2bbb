"""A Russian text file, which can be written back in the very bytes that it came in."""

import codecs
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from bundle_spec.errors import FileError
from bundle_spec.textfile import MARK, decode, name_of, read_bytes

LEGACY = "cp1251"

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
            return (MARK * self.has_mark + text).encode(self.encoding)
        except UnicodeEncodeError as error:
            raise FileError(
                f"The result holds {text[error.start]!r}, which {self.encoding} lacks. "
                "Save the file as UTF-8, or use --json."
            ) from error


def read_document(path: Path, encoding: str | None = None) -> Document:
    """A file, or stdin if `path` is "-". By default: as its mark says, UTF-8 or Windows-1251."""
    data = read_bytes(path)
    text, encoding = decode(data, name_of(path), encoding=encoding, legacy=[LEGACY])
    encoding = codecs.lookup(encoding).name
    if encoding in ("utf-16", "utf-32"):  # Python would write them in this machine's byte order
        encoding += "-be" if data.startswith(MARK.encode(f"{encoding}-be")) else "-le"
    elif encoding in ("ascii", "utf-8-sig"):
        encoding = "utf-8"
    has_mark = encoding.startswith("utf") and data.startswith(MARK.encode(encoding))
    return Document(text, encoding, has_mark)


def read_pairs(sources: Path, corrections: Path) -> list[tuple[str, str]]:
    """Each typed line with its correction. A line that is blank in both files is left out."""
    typed, corrected = (
        read_document(path).normalized.rstrip().split("\n") for path in (sources, corrections)
    )
    for path, lines in ((sources, typed), (corrections, corrected)):
        if lines == [""]:
            raise FileError(f"{path}: it holds no text.")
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
