"""An open bundle. Runtimes and probes reach graphs and sidecars only through it."""

import copy
import logging
import os
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

import mlprogram
from bundle_spec.errors import BundleError
from bundle_spec.hub.locate import locate, require_model
from bundle_spec.one_build import OneBuild, Stamp
from bundle_spec.spec.digests import content_digest
from bundle_spec.spec.manifest import (
    MANIFEST,
    Graph,
    Manifest,
    is_under,
    new_manifest,
    path_in,
    read_manifest,
)
from bundle_spec.spec.sidecars import rows_inside, runs_inside, weights_file
from bundle_spec.spec.variants import identify
from bundle_spec.strict_json import read_json
from bundle_spec.writing.draft import Draft
from mlprogram import ComputeUnits, Engine, uses_core_ml
from mlprogram.types import Array, StrPath

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

ComputeUnitsChoice = ComputeUnits | Mapping[str, ComputeUnits] | None
"""Compute units for every graph, or by role ("*" for the rest). None takes the manifest's.

A function's name, up to any underscore, counts as a role too, and comes before its graph's.
"""


class _Mapped(NamedTuple):
    """A sidecar's file. It outlasts a rename or a removal, but not a write in place.

    `runs` has the values, or for a sidecar inside a graph, the bytes of each run of rows.
    """

    runs: list[Array]
    descriptor: int
    stamp: Stamp | None


class Session:
    """Loads a bundle's graphs when first asked, on one engine.

    `max_loaded` bounds how many functions stay loaded. `layout` lets a runtime open a folder that
    has no `bundle.json`: it is given a draft of the folder, and declares the graphs there.

    All that it reads is of the build that was there when it was opened, or else it raises. With
    `check_hashes`, a model, sidecar or tokenizer must also have its listed hash.
    """

    def __init__(
        self,
        bundle: StrPath,
        *,
        engine: Engine = "auto",
        compute_units: ComputeUnitsChoice = None,
        trace: mlprogram.Trace | None = None,
        max_loaded: int | None = None,
        layout: Callable[[Draft], None] | None = None,
        check_hashes: bool = False,
    ) -> None:
        self.path = locate(bundle, undeclared=require_model) if layout else locate(bundle)
        before = Stamp.of(self.path / MANIFEST)
        self.manifest = _open_manifest(self.path, layout)
        self._build = OneBuild(self.path, self.manifest, check_hashes=check_hashes)
        if Stamp.of(self.path / MANIFEST) != before:
            raise self._build.changed(MANIFEST)
        self.trace = trace
        self._engine = engine
        self._units = (
            {"*": compute_units} if isinstance(compute_units, str) else compute_units or {}
        )
        self._max_loaded = max_loaded
        self._models: dict[tuple[str, str], mlprogram.Model] = {}
        self._sidecars: dict[str, _Mapped] = {}

        graphs = self.manifest["graphs"].values()
        roles = {graph["role"] for graph in graphs}
        roles |= {_role_of(f) for graph in graphs for f in graph["functions"] if f != "main"}
        if unknown := sorted(set(self._units) - roles - {"*"}):
            known = ", ".join(sorted(roles))
            raise BundleError(f"{self.path}: no graph has the role {unknown[0]!r}. Roles: {known}.")
        if self.manifest.get("stand_in"):
            _log.warning("%s is a stand-in: a toy that shows the pipeline, not the model.", bundle)

    @property
    def digest(self) -> str:
        """Identifies the packages, sidecars and tokenizers that the manifest lists."""
        return content_digest(self.manifest)

    @property
    def engine(self) -> str:
        """The engine of the loaded models, or else the one that was asked for."""
        return next((model.engine for model in self._models.values()), self._engine)

    @property
    def runs_on_core_ml(self) -> bool:
        return uses_core_ml(self._engine) and self.trace is None

    @property
    def hides_fp16(self) -> bool:
        """Whether `auto` chose an engine that computes in fp32, where no fp16 overflow shows."""
        return self._engine == "auto" and self.trace is None and not uses_core_ml("auto")

    def traced(self) -> "Session":
        """The same build under `numpy-fp16`, with a new trace. This session unloads its models."""
        self.release()
        traced = copy.copy(self)
        traced.trace, traced._engine, traced._models = mlprogram.Trace(), "numpy-fp16", {}
        return traced

    def has_graph(self, graph: str) -> bool:
        """Whether a graph is on disk. A copy of one variant lacks the others' graphs."""
        entry = self.manifest["graphs"].get(graph)
        return entry is not None and any(self.file(p).is_dir() for p in entry["formats"].values())

    def is_left_out(self, relative: str) -> bool:
        """Whether this is a copy of a variant that lacks the file. A lost file is not left out."""
        if self.file(relative).exists():
            return False
        present = {path for path in self.manifest["files"] if self.file(path).exists()}
        _, expected = identify(self.manifest, present)
        return not any(is_under(path, {relative}) for path in expected)

    def compute_units(self, graph: str, function: str | None = None) -> ComputeUnits:
        entry = self._graph(graph)
        roles = (_role_of(function or entry["default_function"]), entry["role"], "*")
        return next(filter(None, map(self._units.get, roles)), entry["compute_units"])

    def model(self, graph: str, function: str | None = None) -> mlprogram.Model:
        key = (graph, function or self._graph(graph)["default_function"])
        model = self._models.pop(key, None)
        if model is None:
            while self._max_loaded and len(self._models) >= self._max_loaded:
                del self._models[next(iter(self._models))]
            units = self.compute_units(*key)
            model = self.read(
                self.model_path(graph).relative_to(self.path).as_posix(),
                lambda path: mlprogram.load(path, key[1], self._engine, units, self.trace),
            )
        self._models[key] = model  # the most recently used comes last
        return model

    def model_path(self, graph: str) -> Path:
        """Core ML takes the compiled form first, as an app would, and other engines the package."""
        formats = sorted(self._graph(graph)["formats"].items(), reverse=not self.runs_on_core_ml)
        paths = [self.file(relative) for _, relative in formats]
        return next((path for path in paths if path.is_dir()), paths[0])

    def release(self, graph: str | None = None, function: str | None = None) -> None:
        """Unload one function, one graph, or all. Memory is freed once their states are dropped."""
        for key in list(self._models):
            if graph in (None, key[0]) and function in (None, key[1]):
                del self._models[key]

    def hand_over(
        self, source: str, state: mlprogram.State, target: str, into: mlprogram.State
    ) -> None:
        """Copy the states that the manifest links from graph `source` to graph `target`."""
        functions = self._graph(source)["functions"].values()
        states = {name for function in functions for name in function["states"]}
        pairs = {
            (link["source"]["tensor"], link["target"]["tensor"])
            for link in self.manifest.get("links", [])
            if (link["source"]["graph"], link["target"]["graph"]) == (source, target)
            and link["source"]["tensor"] in states
        }
        if not pairs:
            raise BundleError(f"{self.path}: no link hands a state from {source} to {target}.")
        for name, target_name in pairs:
            into.write_state(target_name, state.read_state(name))

    def file(self, relative: str) -> Path:
        return path_in(self.path, relative)

    def read(self, relative: str, reader: Callable[[Path], _T]) -> _T:
        """Call `reader` on a file or folder. Raises if that changed after the bundle was opened."""
        try:
            result = reader(self.file(relative))
        except Exception:
            self._build.confirm(relative, was_read=False)
            raise
        self._build.confirm(relative)
        return result

    def read_json(self, relative: str) -> Any:
        return self.read(relative, read_json)

    def sidecar(self, relative: str) -> Array:
        """A sidecar's stored values: memory-mapped, unless it lies inside a graph."""
        runs, entry = self._runs(relative), self.manifest["sidecars"][relative]
        if "inside" in entry:
            return rows_inside(entry, runs, np.arange(entry["shape"][0]))
        return runs[0]

    def read_rows(self, relative: str, rows: Array) -> Array:
        """Rows of a sidecar as float32, with any scales applied as the manifest says."""
        runs, entry = self._runs(relative), self.manifest["sidecars"][relative]
        stored = rows_inside(entry, runs, rows) if "inside" in entry else runs[0][rows]
        values = np.asarray(stored, np.float32)
        if rule := entry.get("scales"):
            scales, axis = self.sidecar(rule["path"]), rule["axis"]
            along = values.swapaxes(axis, -1)  # a view
            along *= (scales if axis else scales[rows]) / np.float32(rule["divisor"])
        return values

    def _runs(self, relative: str) -> list[Array]:
        if relative not in self._sidecars:
            file, entry = relative, self.manifest.get("sidecars", {}).get(relative)
            if inside := entry and entry.get("inside"):
                model = self.model_path(inside["graph"])
                formats = self._graph(inside["graph"])["formats"].values()
                file = weights_file(next(each for each in formats if self.file(each) == model))
            self._sidecars[relative] = self.read(file, lambda path: self._map(relative, path))
        runs, descriptor, stamp = self._sidecars[relative]
        if Stamp.of(descriptor) != stamp:
            del self._sidecars[relative]
            return self._runs(relative)  # which raises, unless the bytes are the same
        return runs

    def _map(self, relative: str, path: Path) -> _Mapped:
        values: Array
        try:
            entry = self.manifest.get("sidecars", {})[relative]
            if "inside" in entry:
                values = np.memmap(path, np.uint8, "r")
            elif relative.endswith(".npy"):
                values = np.load(path, mmap_mode="r")
            else:
                values = np.memmap(path, entry["dtype"], "r", shape=tuple(entry["shape"]))
            runs = runs_inside(entry, np.asarray(values)) if "inside" in entry else [values]
            descriptor = os.open(path, os.O_RDONLY)
        except (KeyError, OSError, ValueError, EOFError) as error:
            raise BundleError(
                f"{path}: cannot be read as a sidecar ({error}). Run `coreml-bundle validate`."
            ) from error
        weakref.finalize(values, os.close, descriptor)
        return _Mapped(runs, descriptor, Stamp.of(descriptor))

    def _graph(self, graph: str) -> Graph:
        if graph not in self.manifest["graphs"]:
            known = ", ".join(self.manifest["graphs"])
            raise BundleError(f"{self.path}: no graph {graph!r}. It has: {known}.")
        return self.manifest["graphs"][graph]


def _role_of(function: str) -> str:
    return function.partition("_")[0]


def _open_manifest(root: Path, layout: Callable[[Draft], None] | None) -> Manifest:
    if layout is None or (root / MANIFEST).exists():
        return read_manifest(root)
    draft = Draft(root, new_manifest(root.name, "0.0.0"))
    layout(draft)
    return draft.manifest
