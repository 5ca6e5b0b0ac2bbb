"""The model paths and sizes that an app reads from its config, which may therefore change.

`settings` in a manifest names those parts of the config. Either bundle may declare them.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from bundle_spec.checks.diff.snapshot import Snapshot
from bundle_spec.errors import FileError
from bundle_spec.spec.manifest import Manifest, graphs_by_path
from bundle_spec.spec.schema import follow_pointer, to_pointer
from bundle_spec.strict_json import read_json

Target = tuple[str, str]
"""A model's path, and one of its functions."""


class Settings:
    def __init__(self, old: Snapshot, new: Snapshot) -> None:
        places = [*old.manifest.get("settings", []), *new.manifest.get("settings", [])]
        parts = {(place["file"], place["pointer"]) for place in places}
        before, after = (dict(_values(side, parts)) for side in (old, new))
        self._sizes = [{v for v in side.values() if type(v) is int} for side in (before, after)]
        self._old, self._new = _targets(old.manifest, before), _targets(new.manifest, after)

    def is_named(self, path: str, function: str | None = None) -> bool:
        """Whether the old app found this model, or this function of it, through its config."""
        named = self._old.values() if self._new else ()
        return any(path == model and function in (None, name) for model, name in named)

    def successors(self) -> Iterator[tuple[Target, Target]]:
        """Each function that the old config names, with the one that is in its place now."""
        return ((self._old[place], self._new[place]) for place in self._old if place in self._new)

    def accounts_for(self, old: Any, new: Any) -> bool:
        """Whether two shapes differ only in sizes that the two configs give."""
        if not (isinstance(old, list) and isinstance(new, list) and len(old) == len(new)):
            return False
        before, after = self._sizes
        return all(a == b or (a in before and b in after) for a, b in zip(old, new, strict=True))


def _values(side: Snapshot, parts: set[tuple[str, str]]) -> Iterator[tuple[str, Any]]:
    """Every value in those parts, objects and lists included, by its place."""
    for file, pointer in sorted(parts):
        if file in side.manifest["files"]:
            with suppress(FileError):  # the comparison of that file reports it
                document = read_json(side.fetch(file))
                yield from _walk(f"{file}#{pointer}", follow_pointer(document, pointer))


def _walk(place: str, value: Any) -> Iterator[tuple[str, Any]]:
    yield place, value
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk(place + to_pointer(key), inner)


def _targets(manifest: Manifest, values: dict[str, Any]) -> dict[str, Target]:
    """By place, each object that has a model's path and the name of one of its functions."""
    graphs = graphs_by_path(manifest)
    targets = {}
    for place, value in values.items():
        if not isinstance(value, dict):
            continue
        texts = [each for each in value.values() if isinstance(each, str)]
        for path in graphs.keys() & texts:
            for function in graphs[path]["functions"].keys() & texts:
                targets[place] = path, function
    return targets
