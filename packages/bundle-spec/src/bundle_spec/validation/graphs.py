"""Each graph is intact, and is what the manifest says."""

from collections.abc import Iterator
from pathlib import Path

import mlprogram
from bundle_spec import measure
from bundle_spec.manifest import Manifest, path_in
from mlprogram import Finding


def check(root: Path, manifest: Manifest) -> Iterator[Finding]:
    for graph in manifest["graphs"].values():
        for relative in graph["formats"].values():
            try:
                description = mlprogram.describe(path_in(root, relative), check=True)
            except mlprogram.Error as error:
                yield Finding(rule="graph-damaged", where=relative, message=str(error))
                continue
            if measure.measure_functions(description) != graph["functions"]:
                message = "its functions are not the declared ones"
                yield Finding(rule="graph-signature", where=relative, message=message)
