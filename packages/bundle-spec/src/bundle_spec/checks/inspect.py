"""What an app developer needs to know of a bundle, and what each function costs."""

from pathlib import Path

import mlprogram
from bundle_spec.spec.manifest import MANIFEST, Manifest, path_in
from bundle_spec.spec.variants import variant_files


def downloads(root: Path, manifest: Manifest, variant: str | None) -> dict[str, int]:
    """The size of each file that an app fetches for a variant, or for the whole bundle."""
    files = manifest["files"]
    paths = files if variant is None else variant_files(manifest, variant)
    sizes = {path: files[path]["size"] for path in sorted(paths)}
    return {MANIFEST: (root / MANIFEST).stat().st_size, **sizes}


def costs(root: Path, manifest: Manifest) -> dict[str, dict[str, mlprogram.Cost]]:
    """By graph and function, for the packages that are on disk."""
    packages = {name: each["formats"].get("mlpackage") for name, each in manifest["graphs"].items()}
    return {
        name: dict(mlprogram.count_cost(path_in(root, package)))
        for name, package in packages.items()
        if package and path_in(root, package).is_dir()
    }
