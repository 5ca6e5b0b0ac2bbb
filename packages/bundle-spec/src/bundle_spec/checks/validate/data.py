"""Checks the files beside the graphs: JSON files, sidecars, tokenizers and probes."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from bundle_spec.checks.validate.subject import Subject, at, dangling
from bundle_spec.errors import FileError
from bundle_spec.spec import schema
from bundle_spec.spec.manifest import Sidecar, indexed_names, model_folder, probe_data
from bundle_spec.spec.probe_calls import probe_faults
from bundle_spec.spec.rules import broken
from bundle_spec.spec.sidecars import (
    declared_layout,
    first_not_finite,
    npy_layout,
    runs_inside,
    weights_file,
)
from mlprogram import Finding

# A larger JSON file is parsed only if it has a schema, which keeps memory bounded.
_MAX_PLAIN_JSON_BYTES = 4 * 2**20


def check_json(subject: Subject) -> Iterator[Finding]:
    manifest = subject.manifest
    checked_elsewhere = {*manifest.get("tokenizers", {}), *manifest.get("probes", [])}
    by_schema = defaultdict(list)
    for path, entry in manifest["files"].items():
        if path not in subject.readable:
            continue
        if entry.get("schema") in subject.readable:
            by_schema[entry["schema"]].append(path)
        elif (
            path.endswith(".json")
            and not (path in checked_elsewhere or model_folder(path))
            and (subject.root / path).stat().st_size <= _MAX_PLAIN_JSON_BYTES
        ):
            try:
                subject.json(path)
            except FileError as error:
                yield broken("file-json", path, subject.explain(error, path))
    for name, paths in by_schema.items():
        try:
            yield from _apply_schema(subject, name, paths)
        except FileError as error:
            yield broken("schema-invalid", name, subject.explain(error, name))


def check_indexes(subject: Subject) -> Iterator[Finding]:
    for number, index in enumerate(subject.manifest.get("indexes", [])):
        if index["file"] not in subject.manifest["files"]:
            yield dangling(at("indexes", number, "file"), f"listed {index['file']}")
        if index["file"] not in subject.readable:
            continue
        try:
            listed = schema.follow_pointer(subject.json(index["file"]), index["pointer"])
        except FileError:
            listed = None
        names = indexed_names(subject.manifest, index)
        if not isinstance(listed, list) or sorted(map(str, listed)) != names:
            where = f"{index['file']}#{index['pointer']}"
            expected, found = schema.brief(names), schema.brief(listed)
            yield broken("index-differs", where, expected=expected, found=found)


def _apply_schema(subject: Subject, name: str, paths: list[str]) -> Iterator[Finding]:
    schemas = _schemas_beside(subject, name)
    rules, faults = subject.schema(name)
    if faults:
        yield from (each.finding("schema-invalid", name) for each in faults)
        return
    for path in paths:
        try:
            document = subject.json(path)
        except FileError as error:
            yield broken("file-json", path, subject.explain(error, path))
            continue
        for violation in schema.violations(document, rules, siblings=schemas):
            yield violation.finding("file-schema", path)


def _schemas_beside(subject: Subject, name: str) -> dict[str, Any]:
    """The other sound schemas in a schema's folder, by file name."""
    folder = name.rpartition("/")[0]
    found = {}
    for path in subject.readable - {name}:
        if path.endswith(".schema.json") and path.rpartition("/")[0] == folder:
            with suppress(FileError):
                rules, faults = subject.schema(path)
                if not faults:
                    found[path.rpartition("/")[2]] = rules
    return found


def check_sidecars(subject: Subject) -> Iterator[Finding]:
    sidecars = subject.manifest.get("sidecars", {})
    for path, sidecar in sidecars.items():
        if "inside" in sidecar:
            yield from _check_inside(subject, at("sidecars", path, "inside"), sidecar)
        elif path in subject.readable:
            yield from _check_array(subject, path, sidecar)
        if "scales" in sidecar:
            yield from _check_scales(at("sidecars", path, "scales"), sidecar, sidecars)


def _check_array(subject: Subject, path: str, sidecar: Sidecar) -> Iterator[Finding]:
    file, declared = subject.root / path, declared_layout(sidecar)
    try:
        layout = npy_layout(file) if path.endswith(".npy") else declared
    except FileError as error:
        yield broken("sidecar-layout", path, subject.explain(error, path), expected=declared)
        return
    if layout._replace(offset=0) != declared:
        yield broken("sidecar-layout", path, expected=declared, found=layout)
    elif (size := file.stat().st_size) != layout.file_size:
        expected = f"{layout.file_size:,} bytes for {layout}"
        yield broken("sidecar-layout", path, expected=expected, found=f"{size:,} bytes")
    elif first := first_not_finite(file, layout):
        index, value = first
        yield broken("sidecar-not-finite", path, expected="a number", found=f"{value} at {index}")


def _check_inside(subject: Subject, where: str, sidecar: Sidecar) -> Iterator[Finding]:
    """In each format of the graph, since an app may have any one. Rewriting a graph moves rows."""
    inside = sidecar["inside"]
    if (graph := subject.manifest["graphs"].get(inside["graph"])) is None:
        yield dangling(where, f"graph {inside['graph']}")
        return
    for path in map(weights_file, graph["formats"].values()):
        if path not in subject.manifest["files"]:
            yield dangling(where, f"listed {path}")
        if path not in subject.readable:
            continue
        digest = hashlib.sha256()
        try:
            runs = runs_inside(sidecar, np.memmap(subject.root / path, np.uint8, "r"))
        except ValueError as error:
            yield broken("sidecar-layout", where, f"it does not fit {path}: {error}")
            continue
        for run in runs:
            digest.update(run.data)
        if (found := digest.hexdigest()) != inside["sha256"]:
            message = f"{path} has other bytes at its offsets"
            yield broken("sidecar-layout", where, message, expected=inside["sha256"], found=found)


def _check_scales(where: str, sidecar: Sidecar, sidecars: dict[str, Sidecar]) -> Iterator[Finding]:
    path, axis = sidecar["scales"]["path"], sidecar["scales"]["axis"]
    if path not in sidecars:
        yield dangling(where, f"sidecar {path}")
    elif axis >= len(sidecar["shape"]):
        yield dangling(where, f"axis {axis}")
    else:
        count, scales = sidecar["shape"][axis], declared_layout(sidecars[path])
        if scales.dtype.kind != "f" or math.prod(scales.shape) != count:
            yield broken("sidecar-scales", where, expected=f"{count} floats", found=scales)


def check_tokenizers(subject: Subject) -> Iterator[Finding]:
    dimensions = subject.manifest.get("dimensions", {})
    for path, tokenizer in subject.manifest.get("tokenizers", {}).items():
        name = tokenizer.get("vocabulary")
        if name is not None and name not in dimensions:
            yield dangling(at("tokenizers", path, "vocabulary"), f"dimension {name}")
        if path not in subject.readable:
            continue
        try:
            least, greatest = subject.id_range(path)
        except FileError as error:
            yield broken("tokenizer-damaged", path, subject.explain(error, path))
            continue
        limit = dimensions[name]["value"] if name in dimensions else greatest + 1
        if least < 0 or greatest >= limit:
            expected, found = f"ids 0 to {limit - 1}", f"{least} to {greatest}"
            yield broken("tokenizer-range", path, expected=expected, found=found)


def check_probes(subject: Subject) -> Iterator[Finding]:
    for path in subject.manifest.get("probes", []):
        if path not in subject.readable:
            continue
        try:
            document = subject.json(path)
        except FileError as error:
            yield broken("file-json", path, subject.explain(error, path))
            continue
        data = probe_data(path)
        size = (subject.root / data).stat().st_size if data in subject.readable else 0
        yield from probe_faults(subject.manifest, path, document, size)
