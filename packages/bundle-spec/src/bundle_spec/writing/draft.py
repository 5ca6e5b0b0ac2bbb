"""A bundle being written: new files in a staging folder, and the manifest that will list them."""

from collections.abc import Sequence
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import mlprogram
from bundle_spec.spec.digests import changed_config, config_hashes, package_digest
from bundle_spec.spec.files import hash_file, list_files, measure_files
from bundle_spec.spec.manifest import (
    Comparison,
    Dimension,
    Format,
    Graph,
    Manifest,
    Place,
    Precision,
    Scales,
    Sidecar,
    Variant,
    Verification,
    Waiver,
    format_of,
    has_hand_marks,
    is_under,
    path_in,
    source_of,
    verified_config,
)
from bundle_spec.spec.models import measure_functions, raise_minimum_os
from bundle_spec.spec.sidecars import write_array
from bundle_spec.strict_json import format_json
from bundle_spec.writing.app_variant import APP, follow_indexes


class Draft:
    """What `create` and `edit` hand out.

    Write files at `path(...)`; sizes and hashes are measured at the end. The `add_` methods cover
    the fields that need measuring. Set the others on `manifest`, which is plain JSON.
    """

    def __init__(self, folder: Path, manifest: Manifest, *, base: Path | None = None) -> None:
        self.folder = folder
        self.manifest = manifest
        self.removed: set[str] = set()
        self.amended: set[str] = set()
        self._base = base  # the bundle being edited
        self._schemas: dict[str, str] = {}
        self._compiled: set[str] = set()
        self._is_verifying = False
        self._kept_verified: set[str] = set()
        self._measurements: set[str] = set()

    def path(self, relative: str) -> Path:
        """Where to write the bundle's file or package `relative`."""
        path = path_in(self.folder, relative)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def remove(self, relative: str) -> None:
        """Drop a file or a folder that the bundle had, apart from what this draft writes there."""
        self.removed.add(relative)

    def write_text(self, relative: str, text: str, *, schema: Traversable | None = None) -> None:
        """Write a text file. A `schema` is copied into `schemas/`, and `validate` applies it."""
        self.path(relative).write_text(text, encoding="utf-8", newline="")
        if schema is not None:
            self.path(f"schemas/{schema.name}").write_bytes(schema.read_bytes())
            self.use_schema(relative, f"schemas/{schema.name}")

    def amend_text(self, relative: str, text: str) -> None:
        """In an edit, replace a file with a text that keeps its content, so no `.orig` is made."""
        self.write_text(relative, text)
        self.amended.add(relative)

    def write_json(self, relative: str, value: Any, *, schema: Traversable | None = None) -> None:
        self.write_text(relative, format_json(value), schema=schema)

    def use_schema(self, relative: str, schema: str) -> None:
        """Name a schema in the bundle, for `validate` to apply to a file that this draft writes."""
        self._schemas[relative] = schema

    def add_graph(
        self,
        name: str,
        relative: str,
        *,
        role: str,
        compute_units: mlprogram.ComputeUnits,
        precision: Precision | None = None,
        compression: str | None = None,
        waivers: Sequence[Waiver] = (),
    ) -> None:
        """Declare the package or compiled model at `relative`, and read its functions from it."""
        description = mlprogram.describe(self._model(relative))
        graph = Graph(
            role=role,
            formats={format_of(relative): relative},
            compute_units=compute_units,
            default_function=description.default_function,
            functions=measure_functions(description),
        )
        if precision:
            graph["precision"] = precision
        if compression:
            graph["compression"] = compression
        if waivers:
            graph["waivers"] = list(waivers)
        self.manifest["graphs"][name] = graph
        raise_minimum_os(self.manifest, description)

    def add_compiled(self, graph: str, relative: str) -> None:
        """Declare the `.mlmodelc` at `relative` as compiled from the graph's present package."""
        self._model(relative)
        self.manifest["graphs"][graph]["formats"]["mlmodelc"] = relative
        self._compiled.add(graph)

    def add_app_variant(self, description: str, *paths: str, compiled: bool = False) -> None:
        """Offer `paths` and the graphs as the variant `app`. Call it once the graphs are declared.

        An app that loads `compiled` models needs no package, so that format is no longer required.
        """
        format: Format = "mlmodelc" if compiled else "mlpackage"
        self.manifest["required_formats"] = [format]
        graphs = self.manifest["graphs"].values()
        models = [graph["formats"].get(format) or source_of(graph) for graph in graphs]
        variant = Variant(description=description, paths=[*models, *paths])
        self.manifest.setdefault("variants", {})[APP] = variant

    def add_dimension(self, name: str, value: int, *places: Place) -> None:
        """Declare a size, and the places that must equal it."""
        dimensions = self.manifest.setdefault("dimensions", {})
        dimensions[name] = Dimension(value=value, places=list(places))

    def add_sidecar(
        self, relative: str, array: np.ndarray[Any, Any], *, scales: Scales | None = None
    ) -> None:
        """Write an array, as `.npy` if the name says so and else as raw little-endian values."""
        array = np.asarray(array, array.dtype.newbyteorder("<"), order="C")
        write_array(self.path(relative), array, npy=relative.endswith(".npy"))
        self.declare_sidecar(relative, array.dtype, array.shape, scales=scales)

    def declare_sidecar(
        self,
        relative: str,
        dtype: DTypeLike,
        shape: Sequence[int],
        *,
        scales: Scales | None = None,
    ) -> None:
        """Declare an array that the caller writes to `path(relative)`, such as a large one."""
        sidecar = Sidecar(dtype=np.dtype(dtype).name, shape=[int(size) for size in shape])
        if scales is not None:
            sidecar["scales"] = scales
        self.manifest.setdefault("sidecars", {})[relative] = sidecar

    def add_verification(self, digest: str, comparisons: Sequence[Comparison]) -> None:
        """Record what was compared. `digest` is the session's, taken when the comparing began.

        It covers the app's config as this draft leaves it. Results for the same files on other
        engines are kept.
        """
        earlier = self.manifest.get("verification")
        engines = {comparison["engine"] for comparison in comparisons}
        kept = earlier["comparisons"] if earlier and earlier["digest"] == digest else []
        if changed_config(self.manifest):
            kept = []
        self._is_verifying = True
        self.manifest["verification"] = Verification(
            digest=digest,
            comparisons=[*(each for each in kept if each["engine"] not in engines), *comparisons],
        )

    def keep_verified(self, relative: str) -> None:
        """Say that what this edit does to a file changes no result, as with a list of voices.

        It has no effect if somebody else has changed the file since the verification.
        """
        recorded = verified_config(self.manifest).get(relative)
        if self._base and recorded:
            file = path_in(self._base, relative)
            if file.is_file() and hash_file(file) == recorded:
                self._kept_verified.add(relative)

    def add_measurement(self, relative: str) -> None:
        """Say that a file has figures or samples of this build. A rebuild sets it aside."""
        self._measurements.add(relative)
        self.keep_verified(relative)

    def measure_files(self) -> None:
        """Enter the staged files in the manifest and drop the removed."""
        files = self.manifest["files"]
        staged = list_files(self.folder, files)
        for relative, measured in measure_files(self.folder, staged).items():
            entry = files.setdefault(relative, measured)
            if entry is measured or entry["sha256"] != measured["sha256"]:
                if entry.pop("by_hand", False):  # that file is set aside, and this one is a tool's
                    entry.pop("added", None)
                if not has_hand_marks(self.manifest):
                    entry["by_hand"] = False
            entry.update(measured)
            if relative in self._measurements:
                entry["measurement"] = True
            if relative in self._schemas:
                files[relative]["schema"] = self._schemas[relative]
        for relative in set(files).difference(staged):
            if is_under(relative, self.removed):
                del files[relative]
        follow_indexes(self.manifest)
        for graph in (self.manifest["graphs"][name] for name in self._compiled):
            if package := graph["formats"].get("mlpackage"):
                graph["compiled_from"] = package_digest(self.manifest, package)
        if self._is_verifying and "verification" in self.manifest:
            self.manifest["verification"]["config"] = config_hashes(self.manifest)
        if self._kept_verified:
            recorded, now = verified_config(self.manifest), config_hashes(self.manifest)
            for relative in self._kept_verified:
                recorded.pop(relative, None)
            recorded |= {path: now[path] for path in sorted(self._kept_verified & now.keys())}

    def _model(self, relative: str) -> Path:
        """A model's folder. If this draft wrote it, all of the older one's files are dropped."""
        staged = path_in(self.folder, relative)
        if self._base is not None and not staged.exists():
            return self._base / relative
        self.remove(relative)
        return staged
