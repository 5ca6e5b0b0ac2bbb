"""JSON as an app's decoder takes it."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from bundle_spec.errors import FileError
from bundle_spec.text_files import MAX_BYTES, name_of, read_text

MAX_DEPTH = 64


def read_json(
    path: Path, *, encoding: str | None = None, likely: Sequence[str] = (), limit: int = MAX_BYTES
) -> Any:
    return parse_json(read_text(path, encoding=encoding, likely=likely, limit=limit), name_of(path))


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
