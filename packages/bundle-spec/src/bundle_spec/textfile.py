"""Text and JSON files, as people really save them."""

import codecs
import json
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from bundle_spec.errors import FileError

MAX_BYTES = 64 * 2**20

# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def read_text(path: Path, *, legacy: Sequence[str] = (), limit: int = MAX_BYTES) -> str:
    """The text of a file, or of stdin if `path` is "-". Line ends are left as they are.

    A byte order mark names the encoding. Without one it is UTF-8 or, failing that, the first of
    the `legacy` encodings that fits.
    """
    is_stdin = str(path) == "-"
    where = "stdin" if is_stdin else str(path)
    try:
        with nullcontext(sys.stdin.buffer) if is_stdin else path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise FileError(f"{where}: {error.strerror}.") from error
    if len(data) > limit:
        raise FileError(f"{where}: expected at most {limit:,} bytes, found more. Split the file.")
    return decode(data, where, legacy=legacy)


def decode(data: bytes, where: str, *, legacy: Sequence[str] = ()) -> str:
    marked = [encoding for mark, encoding in _MARKS if data.startswith(mark)]
    if not marked and b"\0" in data:
        raise FileError(f"{where}: binary, or UTF-16 with no byte order mark. Save it as UTF-8.")
    failures = []
    for encoding in marked[:1] or ["utf-8", *legacy]:
        try:
            return data.decode(encoding)
        except UnicodeDecodeError as error:
            failures.append(error)
    first = failures[0]
    line = data.count(b"\n", 0, first.start) + 1
    raise FileError(f"{where}, line {line}: not valid {first.encoding}. Save the file as UTF-8.")


def read_json(path: Path, *, legacy: Sequence[str] = (), limit: int = MAX_BYTES) -> Any:
    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for key, value in pairs:
            if key in members:
                raise FileError(f"{path}: the key {key!r} appears twice. Keep one.")
            members[key] = value
        return members

    text = read_text(path, legacy=legacy, limit=limit)
    try:
        return json.loads(text, object_pairs_hook=without_duplicates)
    except json.JSONDecodeError as error:
        where = f"{path}, line {error.lineno}, column {error.colno}"
        raise FileError(f"{where}: not valid JSON ({error.msg}).") from error
    except (RecursionError, ValueError) as error:
        raise FileError(f"{path}: nested too deeply, or a number is too long.") from error


def format_json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n"
