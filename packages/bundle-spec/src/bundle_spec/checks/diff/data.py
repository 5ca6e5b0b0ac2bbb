"""Every file that an app could read is still there, and still means the same."""

from collections.abc import Iterable, Iterator, Set
from itertools import islice
from os.path import commonprefix
from typing import Any

from bundle_spec.checks.diff.settings import Settings
from bundle_spec.checks.diff.snapshot import Snapshot
from bundle_spec.errors import FileError
from bundle_spec.spec import schema
from bundle_spec.spec.manifest import (
    Manifest,
    Sidecar,
    is_for_people,
    is_under,
    model_folder,
    probe_files,
)
from bundle_spec.spec.rules import broken
from bundle_spec.spec.tokenizers import guess_format, read_tokens
from bundle_spec.spec.variants import variant_files
from bundle_spec.strict_json import read_json
from mlprogram import Finding

_MOST_VALUES = 50  # named in one file; a voice or a table has thousands
_DECLARED = ("dtype", "shape", "scales")  # of a sidecar
_JSON_TYPES = {dict: "an object", list: "an array", str: "a string", bool: "a boolean"}


def _app_paths(files: Set[str], *manifests: Manifest) -> set[str]:
    """What an app opens: a model as a whole, and no probe, schema, measurement or Python wheel."""
    unread = {"probes", "schemas", "test_vectors.json"}
    for manifest in manifests:
        unread |= {*manifest.get("unread", []), *probe_files(manifest)}
        unread |= {path for path, entry in manifest["files"].items() if entry.get("measurement")}
    paths = (path for path in files if not (path.endswith(".whl") or is_under(path, unread)))
    return {model_folder(path) or path for path in paths}


def check_files(old: Snapshot, new: Snapshot, settings: Settings) -> Iterator[Finding]:
    a, b = old.manifest, new.manifest
    remaining = _app_paths(b["files"].keys(), a, b)
    added_by_hash = {entry["sha256"]: p for p, entry in b["files"].items() if p not in a["files"]}
    for path in sorted(_app_paths(a["files"].keys(), a, b) - remaining):
        if not settings.is_named(path):
            moved = path in a["files"] and added_by_hash.get(a["files"][path]["sha256"])
            found = f"its bytes at {moved}" if moved else "nothing"
            yield broken("file-removed", path, "gone", expected=path, found=found)
    for name in a.get("variants", {}):
        if name not in b.get("variants", {}):
            yield broken("variant-removed", name, "gone", expected="a variant", found="nothing")
            continue
        before, after = (_app_paths(variant_files(each, name), a, b) for each in (a, b))
        for path in sorted((before - after) & remaining):
            yield broken("variant-removed", name, "it lost a file", expected=path, found="nothing")


def check_contents(old: Snapshot, new: Snapshot, settings: Settings) -> Iterator[Finding]:
    a, b = old.manifest["files"], new.manifest["files"]
    yield from _check_sidecars_inside(old, new, settings)
    for path in sorted(_app_paths(a.keys() & b.keys(), old.manifest, new.manifest) & a.keys()):
        if path in old.manifest.get("sidecars", {}):
            yield from _check_sidecar(old, new, path, settings)
        elif a[path]["sha256"] != b[path]["sha256"]:
            try:
                yield from _check_changed(old, new, path)
            except FileError as error:
                reason = str(error).rpartition(path)[2].lstrip(",: ")
                yield broken("not-comparable", path, f"it changed, and cannot be read: {reason}")


def _check_changed(old: Snapshot, new: Snapshot, path: str) -> Iterator[Finding]:
    tokenizer = old.manifest.get("tokenizers", {}).get(path)
    name = path.rpartition("/")[2].lower()
    if format := tokenizer["format"] if tokenizer else guess_format(path):
        before, after = (read_tokens(side.fetch(path), format) for side in (old, new))
        moved = [token for token in before | after if before.get(token) != after.get(token)]
        if moved:
            token, message = moved[0], f"tokens that are new, gone or moved: {len(moved):,}"
            expected, found = (f"{token!r}: {ids.get(token, 'no id')}" for ids in (before, after))
            yield broken("tokens-changed", path, message, expected=expected, found=found)
        elif format == "huggingface":  # such as its merges or its normalizer
            yield from _check_values(path, *(read_json(side.fetch(path)) for side in (old, new)))
    elif name.endswith(".json"):
        documents = read_json(old.fetch(path)), read_json(new.fetch(path))
        yield from _check_keys(f"{path}#", *documents)
        yield from _check_values(path, *documents)
    elif is_for_people(path) or name.endswith(".py"):
        return
    elif old.declared and new.declared:
        yield broken("value-changed", path, "its contents changed")
    else:
        yield broken("not-comparable", path, "it changed, and no bundle.json gives its layout")


def _check_values(path: str, old: Any, new: Any) -> Iterator[Finding]:
    changes = _changed_values(f"{path}#", old, new)
    for where, before, after in islice(changes, _MOST_VALUES):
        yield broken("value-changed", where, "changed", expected=before, found=after)
    if rest := sum(1 for _ in changes):
        yield broken("value-changed", path, f"more values changed: {rest:,}")


def _changed_values(where: str, old: Any, new: Any) -> Iterator[tuple[str, str, str]]:
    """Each place with both values. A short list of plain values, such as stop ids, is one value."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            if key in new:
                yield from _changed_values(where + schema.to_pointer(key), old[key], new[key])
    elif isinstance(old, list) and isinstance(new, list):
        if max(len(old), len(new)) <= 8 and not any(isinstance(e, dict | list) for e in old):
            if old != new:
                yield where, schema.brief(old), schema.brief(new)
            return
        if len(old) != len(new):
            yield where, f"{len(old):,} items", f"{len(new):,} items"
        for index, (first, second) in enumerate(zip(old, new, strict=False)):
            yield from _changed_values(f"{where}/{index}", first, second)
    elif old != new and not _has_another_type(old, new):
        # Two long texts are shown from just before their first difference.
        start = 0
        if isinstance(old, str) and max(len(old), len(new)) > 90:
            start = max(len(commonprefix([old, new])) - 20, 0)  # noqa: RUF071  (texts, not paths)
        before, after = (f"...{each[start:]}" if start else each for each in (old, new))
        yield where, schema.brief(before), schema.brief(after)


def _type_of(value: Any) -> str:
    return _JSON_TYPES.get(type(value), "a number")


def _has_another_type(old: Any, new: Any) -> bool:
    return old is not None and (new is None or _type_of(old) != _type_of(new))


def _check_keys(where: str, old: Any, new: Any) -> Iterator[Finding]:
    if _has_another_type(old, new):
        message, before = "it has another type", _type_of(old)
        yield broken("config-changed", where, message, expected=before, found=schema.brief(new))
    elif isinstance(old, dict):
        for key, value in old.items():
            place = where + schema.to_pointer(key)
            if key in new:
                yield from _check_keys(place, value, new[key])
            else:
                yield broken("config-changed", place, "gone", expected="a key", found="nothing")
    elif isinstance(old, list):
        for index, (first, second) in enumerate(zip(old, new, strict=False)):
            yield from _check_keys(f"{where}/{index}", first, second)


def _check_sidecars_inside(old: Snapshot, new: Snapshot, settings: Settings) -> Iterator[Finding]:
    """An app takes their offsets from the manifest, so those may change."""
    before, after = (
        {name: each for name, each in side.manifest.get("sidecars", {}).items() if "inside" in each}
        for side in (old, new)
    )
    has_lost_one = old.manifest.get("sidecars", {}).keys() - new.manifest.get("sidecars", {}).keys()
    for name in sorted(after.keys() - before.keys()) if has_lost_one else ():
        graph = after[name]["inside"]["graph"]
        message = f"it has no file: read its rows from {graph}'s weights, at its `inside` offsets"
        yield broken("sidecar-changed", name, message)
    for name, sidecar in before.items():
        if name in after:
            yield from _check_layout(name, sidecar, after[name], _DECLARED, settings)
        else:
            yield broken("sidecar-changed", name, "gone", expected="a sidecar", found="nothing")


def _check_layout(
    path: str, before: Sidecar, after: Sidecar, keys: Iterable[str], settings: Settings
) -> Iterator[Finding]:
    for key in keys:
        old, new = before.get(key), after.get(key)
        if old != new and not settings.accounts_for(old, new):
            expected, found = schema.brief(old), schema.brief(new)
            message = f"its {key} changed"
            yield broken("sidecar-changed", path, message, expected=expected, found=found)


def _check_sidecar(
    old: Snapshot, new: Snapshot, path: str, settings: Settings
) -> Iterator[Finding]:
    before, after = old.manifest["sidecars"][path], new.manifest.get("sidecars", {}).get(path)
    known = old.declared and new.declared
    if after is not None:
        keys = _DECLARED if known else ("dtype", "shape")
        yield from _check_layout(path, before, after, keys, settings)
    # Bytes are as a rule quantised values, and a .npy header does not say how they are scaled.
    is_unclear = after is None or (not known and before["dtype"] in ("int8", "uint8"))
    hashes = {side.manifest["files"][path]["sha256"] for side in (old, new)}
    if len(hashes) > 1 and (is_unclear or path in new.unread):
        yield broken(
            "not-comparable", path, "it changed, and its layout or scaling is not declared"
        )
