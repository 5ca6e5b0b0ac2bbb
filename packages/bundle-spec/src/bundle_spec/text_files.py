"""Text and JSON files, as people really save them."""

import re
import string
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

from bundle_spec.errors import FileError
from bundle_spec.paths import user_path
from mlprogram.internal import LFS_POINTER

MAX_BYTES = 64 * 2**20
MARK = "\ufeff"

_WITH_BOM = ("utf-8-sig", "utf-16", "utf-32")
_UNICODE = ("ascii", "utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", *_WITH_BOM)
# chardet takes a text that starts with "BMW" for a bitmap, and one with "MZ" for a program. Which
# ASCII character stands where says nothing about our encodings, so it is shown them all as "a".
_PLAIN = (string.printable + "\x1a").encode()  # Ctrl-Z ends a DOS file
_MASK = bytes.maketrans(_PLAIN, b"a" * len(_PLAIN))

_NOT_PLAIN_TEXT = {
    LFS_POINTER: "a Git LFS pointer, not the file. Run `git lfs pull`",
    b"{\\rtf": "rich text (RTF). Save it as plain text",
    b"%PDF-": "a PDF. Save it as plain text",
    b"PK\3\4": "a zip archive, or a document such as .docx. Save it as plain text",
    b"\x1f\x8b": "compressed with gzip. Unpack it",
}
_REMEDY = "Save the file as UTF-8, or, if it is a command's input, give --encoding."
_HAS_NUL = f"it has a NUL character: it is binary, or UTF-16 with no byte order mark. {_REMEDY}"

_BREAKS = r"\n\r\v\f\x1c-\x1e\x85\u2028\u2029"
_LINE = re.compile(rf"(?!\Z)([^{_BREAKS}]*)(?:\r\n|[{_BREAKS}])?")


def read_text(
    path: Path, *, encoding: str | None = None, likely: Sequence[str] = (), limit: int = MAX_BYTES
) -> str:
    """The text of a file, or of stdin if `path` is "-". Line ends are left as they are.

    `encoding` is the user's choice, which only a byte order mark overrules. Without one, a file
    that is not Unicode is refused, since a wrong guess gives wrong letters and no error. The
    message suggests the `likely` encodings.
    """
    data = read_bytes(path, limit=limit)
    return decode(data, name_of(path), encoding=encoding, likely=likely)[0]


def decode(
    data: bytes,
    where: str,
    *,
    encoding: str | None = None,
    likely: Sequence[str] = (),
    is_one_of_several: bool = False,
) -> tuple[str, str]:
    """The text without its byte order mark, and the encoding that it was read in.

    `is_one_of_several` is for a command whose one `--encoding` covers several files. A file that
    is clearly UTF-8 is then read as that.
    """
    import chardet  # too slow for --help

    for start, cause in _NOT_PLAIN_TEXT.items():
        if data.startswith(start):
            raise FileError(f"{where}: {cause}.")
    # chardet forgives a cut-off last character, and b"caf\xe9" would pass for UTF-8: so add more.
    sample = (data + data[:4]).translate(_MASK)
    result = chardet.detect(
        sample,
        include_encodings=_UNICODE,
        no_match_encoding="utf-8",
        max_bytes=len(sample) + 1,
        compat_names=False,
        prefer_superset=False,
    )
    found = result["encoding"]
    is_utf_8 = found == "utf-8" and result["confidence"] > chardet.MINIMUM_THRESHOLD
    is_certain = found in _WITH_BOM or (is_one_of_several and is_utf_8)
    chosen = found if is_certain else encoding or found
    remedy = f"Save it as UTF-8, or give --encoding {' or '.join(likely)}." if likely else _REMEDY
    if chosen is None:
        raise FileError(f"{where}: binary, or text in an unexpected encoding. {remedy}")
    try:
        text = data.decode(chosen)
    except UnicodeDecodeError as error:
        if b"\0" in data and not is_certain and not encoding:  # chardet took that for UTF-16
            raise FileError(f"{where}: {_HAS_NUL}") from error
        line = error.object[: error.start].decode(chosen, "replace").count("\n") + 1
        raise FileError(f"{where}, line {line}: not valid {chosen}. {remedy}") from error
    except (LookupError, ValueError) as error:
        raise FileError(f"{where}: cannot be read as {chosen} ({error}).") from error
    if "\0" in text and chosen not in _WITH_BOM:
        raise FileError(f"{where}: {_HAS_NUL}")
    return text.removeprefix(MARK), chosen


def iter_lines(text: str) -> Iterator[str]:
    """What `text.splitlines()` gives, one line at a time."""
    return (line[1] for line in _LINE.finditer(text))


def read_bytes(path: Path, *, limit: int = MAX_BYTES) -> bytes:
    name = name_of(path)
    try:
        opened = nullcontext(sys.stdin.buffer) if str(path) == "-" else user_path(path).open("rb")
        with opened as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise FileError(f"{name}: {error.strerror}.") from error
    if len(data) > limit:
        raise FileError(
            f"{name}: expected at most {limit:,} bytes, found more. Split or shorten it."
        )
    return data


def refuse_pointer(path: Path) -> None:
    """A clone made without Git LFS has a few lines of text in the place of each large file."""
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise FileError(f"{path}: {_NOT_PLAIN_TEXT[LFS_POINTER]}.")


def name_of(path: Path) -> str:
    return "stdin" if str(path) == "-" else str(path)
