"""Checked reading of a checkpoint's config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

from bundle_spec import FileError
from bundle_spec.strict_json import read_json
from bundle_spec.text_files import refuse_pointer
from coreml_model_kit.errors import CheckpointError

_T = TypeVar("_T")


@dataclass(frozen=True)
class Fields:
    """One object or list in the config `file`, at the JSON pointer `pointer`."""

    values: Any
    file: object
    pointer: str = ""

    def get(self, key: str | int, default: Any = None) -> Any:
        return self.values[key] if isinstance(key, int) else self.values.get(key, default)

    def fail(self, key: str | int, expected: object) -> CheckpointError:
        where = f"{self.file}#{self.pointer}/{key}"
        found = self.get(key)
        if isinstance(found, str) and found[:1].isdigit():
            found = f"the text {found!r}"
        return CheckpointError(f"{where}: expected {expected}, found {found}.")

    def part(self, key: str | int, kind: type = dict) -> "Fields":
        if not isinstance(self.get(key), kind):
            raise self.fail(key, f"a {kind.__name__}")
        return Fields(self.get(key), self.file, f"{self.pointer}/{key}")

    def size(self, key: str | int) -> int:
        if not isinstance(value := self.get(key), int) or value < 1:
            raise self.fail(key, "a positive integer")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        if not isinstance(value := self.get(key, default), int | float) or value <= 0:
            raise self.fail(key, "a positive number")
        return float(value)

    def divisor(self, key: str, of: int) -> int:
        if of % self.size(key):
            raise self.fail(key, f"a divisor of {of}")
        return self.size(key)

    def fill(self, cls: type[_T], **given: Any) -> _T:
        """The dataclass `cls`. A field that is not `given` is the size or number of its name."""
        read: dict[type, Callable[[str], float]] = {int: self.size, float: self.number}
        fields = get_type_hints(cls).items()
        return cls(**given, **{key: read[kind](key) for key, kind in fields if key not in given})

    def require(self, **supported: object) -> None:
        """Refuse a setting that would change the maths. A tuple has alternatives.

        A key may be absent, so the first value must be upstream's default.
        """
        for key, value in supported.items():
            choices = value if isinstance(value, tuple) else (value,)
            if self.get(key, choices[0]) not in choices:
                raise self.fail(key, " or ".join(map(str, choices)))


def require_file(path: Path) -> Path:
    """`path`, if it is there and is not a Git LFS pointer."""
    if path.is_symlink() and not path.exists():
        raise CheckpointError(
            f"{path}: a link to {path.readlink()}, which is not there. "
            "Copy a snapshot of the Hub's cache with `cp -RL`."
        )
    if not path.is_file():
        is_cache = (path.parent / "snapshots").is_dir()
        fix = " Of the Hub's cache, give a folder in snapshots/." if is_cache else ""
        raise CheckpointError(f"{path}: the checkpoint lacks this file.{fix}")
    try:
        refuse_pointer(path)
    except FileError as error:
        raise CheckpointError(*error.args) from None
    return path


def read_config(folder: Path, *model_types: str) -> dict[str, Any]:
    """`config.json`, if it is that of one of `model_types`."""
    path = require_file(folder / "config.json")
    config = read_json(path)
    found = config.get("model_type") if isinstance(config, dict) else None
    if found not in model_types:
        raise CheckpointError(
            f"{path}: expected model_type {' or '.join(model_types)}, found {found}. "
            "This is a checkpoint of another architecture."
        )
    return config


def require_ids_below(vocab_size: int, ids: Mapping[str, int], tokenizer: Path) -> None:
    if (last := max(ids.values(), default=0)) >= vocab_size:
        raise CheckpointError(
            f"{tokenizer}: expected token ids below vocab_size {vocab_size}, found {last}. "
            "The tokenizer is not this model's."
        )


def read_optional(path: Path) -> dict[str, Any]:
    """A JSON object that a checkpoint may lack."""
    values = read_json(path) if path.exists() else {}
    if not isinstance(values, dict):
        raise CheckpointError(f"{path}: expected a JSON object.")
    return values
