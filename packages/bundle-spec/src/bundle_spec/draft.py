"""A bundle being written: new files in a staging folder, and the manifest that will list them."""

from collections.abc import Sequence
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import numpy as np

import mlprogram
from bundle_spec import measure
from bundle_spec.manifest import (
    Comparison,
    Dimension,
    Format,
    Graph,
    Manifest,
    Place,
    Precision,
    Scales,
    Sidecar,
    Verification,
    Waiver,
    path_in,
)
from bundle_spec.textfile import format_json


class Draft:
    """What `create` and `edit` hand out.

    Write files at `path(...)`; sizes and hashes are measured at the end. The `add_` methods cover
    the fields that need measuring. Set the others on `manifest`, which is plain JSON.
    """

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        self.removed: set[str] = set()
        self._schemas: dict[str, str] = {}

    def path(self, relative: str) -> Path:
        """Where to write the bundle's file or package `relative`."""
        path = path_in(self.folder, relative)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def remove(self, relative: str) -> None:
        """Drop a file or a folder that the bundle had, apart from what this draft writes there."""
        self.removed.add(relative)

    def write_text(self, relative: str, text: str) -> None:
        self.path(relative).write_text(text, encoding="utf-8")

    def write_json(self, relative: str, value: Any, *, schema: Traversable | None = None) -> None:
        """Write a JSON file. Its `schema` is copied into `schemas/`, and `validate` applies it."""
        self.write_text(relative, format_json(value))
        if schema is not None:
            self._schemas[relative] = f"schemas/{schema.name}"
            self.path(self._schemas[relative]).write_bytes(schema.read_bytes())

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
        description = mlprogram.describe(path_in(self.folder, relative))
        format: Format = "mlmodelc" if relative.endswith(".mlmodelc") else "mlpackage"
        graph = Graph(
            role=role,
            formats={format: relative},
            compute_units=compute_units,
            default_function=description.default_function,
            functions=measure.measure_functions(description),
        )
        if precision:
            graph["precision"] = precision
        if compression:
            graph["compression"] = compression
        if waivers:
            graph["waivers"] = list(waivers)
        self.manifest["graphs"][name] = graph
        declared = self.manifest["minimum_os"]
        for system, needed in measure.minimum_os(description).items():
            declared[system] = max(needed, declared.get(system, "0"), key=measure.os_order)

    def add_dimension(self, name: str, value: int, *places: Place) -> None:
        """Declare a size, and the places that must equal it."""
        dimensions = self.manifest.setdefault("dimensions", {})
        dimensions[name] = Dimension(value=value, places=list(places))

    def add_sidecar(
        self, relative: str, array: np.ndarray[Any, Any], *, scales: Scales | None = None
    ) -> None:
        """Write an array, as `.npy` if the name says so and else as raw little-endian values."""
        if relative.endswith(".npy"):
            np.save(self.path(relative), np.ascontiguousarray(array))
        else:
            array.tofile(self.path(relative))
        sidecar = Sidecar(dtype=array.dtype.name, shape=list(array.shape))
        if scales is not None:
            sidecar["scales"] = scales
        self.manifest.setdefault("sidecars", {})[relative] = sidecar

    def add_verification(self, digest: str, comparisons: Sequence[Comparison]) -> None:
        """Record what was compared. `digest` is the session's, taken when the comparing began.

        Results for the same files on other engines are kept.
        """
        earlier = self.manifest.get("verification")
        engines = {comparison["engine"] for comparison in comparisons}
        kept = earlier["comparisons"] if earlier and earlier["digest"] == digest else []
        self.manifest["verification"] = Verification(
            digest=digest,
            comparisons=[*(each for each in kept if each["engine"] not in engines), *comparisons],
        )

    def measure_files(self) -> list[str]:
        """Enter the staged files in the manifest, and return their paths."""
        files = self.manifest["files"]
        staged = measure.list_files(self.folder)
        for relative in staged:
            measured = measure.measure_file(self.folder / relative)
            files.setdefault(relative, measured).update(measured)
            if relative in self._schemas:
                files[relative]["schema"] = self._schemas[relative]
        self.manifest["files"] = dict(sorted(files.items()))
        return staged
