"""A Russian text file, which is written back in its own encoding and line ends."""

import codecs
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bundle_spec import FileError
from bundle_spec.text_files import MARK, decode, iter_lines, name_of, read_bytes
from coreml_model_kit.runtime import compose
from gemma_ru_coreml.contract import LEGACY_ENCODINGS

_LONGEST_LINE = 5000  # aligning two lines that have nothing in common takes quadratic time


@dataclass(frozen=True)
class Document:
    """`text` is without the byte order mark, and has its line ends as they were."""

    text: str
    encoding: str = "utf-8"
    has_mark: bool = False

    @property
    def normalized(self) -> str:
        return compose(self.text.replace("\r\n", "\n").replace("\r", "\n"))

    def encode(self, text: str) -> bytes:
        """Another text, in this document's form."""
        try:
            return (MARK + text if self.has_mark else text).encode(self.encoding)
        except UnicodeEncodeError as error:
            raise FileError(
                f"The result holds {error.object[error.start]!r}, which {self.encoding} lacks. "
                "Save the file as UTF-8, or use --json."
            ) from error


def read_document(
    path: Path, encoding: str | None = None, *, is_one_of_several: bool = False
) -> Document:
    """A file, or stdin if `path` is "-". Without an `encoding`, it must be Unicode."""
    data = read_bytes(path)
    text, encoding = decode(
        data,
        name_of(path),
        encoding=encoding,
        likely=LEGACY_ENCODINGS,
        is_one_of_several=is_one_of_several,
    )
    encoding = codecs.lookup(encoding).name
    if encoding in ("utf-16", "utf-32"):  # Python would write them in this machine's byte order
        encoding += "-be" if data.startswith(MARK.encode(f"{encoding}-be")) else "-le"
    elif encoding in ("ascii", "utf-8-sig"):
        encoding = "utf-8"
    has_mark = encoding.startswith("utf") and data.startswith(MARK.encode(encoding))
    return Document(text, encoding, has_mark)


def read_corpus(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Its lines, with the plain spaces that the proofreader shows the model."""
    return iter_lines(_read_some_text(path, encoding).replace("\xa0", " "))


def read_pairs(
    sources: Path, corrections: Path, encoding: str | None = None
) -> list[tuple[str, str]]:
    """Each typed line with its correction. A line that is blank in both files is left out."""
    texts = [_read_some_text(path, encoding).rstrip() for path in (sources, corrections)]
    typed, corrected = (text.count("\n") + 1 for text in texts)
    if typed != corrected:
        raise FileError(
            f"Expected a correction for each line: {sources} has {typed} lines, "
            f"and {corrections} has {corrected}."
        )
    pairs = []
    lines = (map(str.strip, io.StringIO(text)) for text in texts)
    for number, (a, b) in enumerate(zip(*lines, strict=True), 1):
        if (longest := max(len(a), len(b))) > _LONGEST_LINE:
            raise FileError(
                f"{sources if len(a) == longest else corrections}, line {number}: expected at most "
                f"{_LONGEST_LINE:,} characters, found {longest:,}. Put one sentence on each line."
            )
        if a and b:
            pairs.append((a, b))
        # A line of only punctuation may have a blank correction.
        elif any(character.isalnum() for character in a + b):
            raise FileError(
                f"{corrections if a else sources}, line {number}: it is blank here alone."
            )
    return pairs


def _read_some_text(path: Path, encoding: str | None) -> str:
    text = read_document(path, encoding, is_one_of_several=True).normalized
    if not text.strip():
        raise FileError(f"{name_of(path)}: it holds no text.")
    return text
