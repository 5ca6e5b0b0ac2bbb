"""Text and JSON files, as people really save them."""

import codecs
import json
import math
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NoReturn

from bundle_spec.errors import FileError

MAX_BYTES = 64 * 2**20
MAX_DEPTH = 64
LFS_POINTER = "version https://git-lfs.github.com/spec/"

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
    return decode(read_bytes(path, limit=limit), _name(path), legacy=legacy)


def read_bytes(path: Path, *, limit: int = MAX_BYTES) -> bytes:
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise FileError(f"{_name(path)}: {error.strerror}.") from error
    if len(data) > limit:
        raise FileError(
            f"{_name(path)}: expected at most {limit:,} bytes, found more. Split the file."
        )
    return data


def _name(path: Path) -> str:
    return "stdin" if str(path) == "-" else str(path)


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
    line = first.object[: first.start].decode(first.encoding, "replace").count("\n") + 1
    raise FileError(f"{where}, line {line}: not valid {first.encoding}. Save the file as UTF-8.")


def read_json(path: Path, *, legacy: Sequence[str] = (), limit: int = MAX_BYTES) -> Any:
    return parse_json(read_text(path, legacy=legacy, limit=limit), _name(path))


def parse_json(text: str, where: str) -> Any:
    """JSON as an app's decoder takes it: with no NaN, and no key twice."""

    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for key, value in pairs:
            if key in members:
                raise FileError(f"{where}: the key {key!r} appears twice. Keep one.")
            members[key] = value
        return members

    def refuse(constant: str) -> NoReturn:
        raise FileError(f"{where}: not valid JSON ({constant} is not a number).")

    def finite(number: str) -> float:
        if math.isinf(value := float(number)):
            raise ValueError(number)
        return value

    if text.startswith(LFS_POINTER):
        raise FileError(f"{where}: a Git LFS pointer, not the file. Run `git lfs pull`.")
    try:
        value = json.loads(
            text, object_pairs_hook=without_duplicates, parse_constant=refuse, parse_float=finite
        )
        too_deep = _is_too_deep(value)
    except json.JSONDecodeError as error:
        place = f"{where}, line {error.lineno}, column {error.colno}"
        raise FileError(f"{place}: not valid JSON ({error.msg}).") from error
    except ValueError as error:
        raise FileError(f"{where}: a number is too large.") from error
    except RecursionError:
        too_deep = True
    if too_deep:
        raise FileError(f"{where}: expected at most {MAX_DEPTH} levels of nesting, found more.")
    return value


def _is_too_deep(value: Any) -> bool:
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for each in members for item in each if isinstance(item, dict | list)]
    return bool(level)


def format_json(value: Any) -> str:
    text = json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n"
    return text.encode(errors="backslashreplace").decode()  # half a surrogate pair stays escaped
