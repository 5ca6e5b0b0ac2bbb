"""The fields of a manifest that are read off the files rather than declared."""

import hashlib
import os
from pathlib import Path

import mlprogram
from bundle_spec.manifest import MANIFEST, Feature, File, Function, Manifest, is_under

# Version control, download caches and Finder leave these. The model card is for people.
_IGNORED_NAMES = {".git", ".gitattributes", ".cache", ".DS_Store"}
_UNLISTED_PATHS = {MANIFEST, "README.md"}

_OS_FOR_SPECIFICATION = {
    6: {"ios": "15.0", "macos": "12.0"},
    7: {"ios": "16.0", "macos": "13.0"},
    8: {"ios": "17.0", "macos": "14.0"},
    9: {"ios": "18.0", "macos": "15.0"},
    10: {"ios": "26.0", "macos": "26.0"},
}


def list_files(root: Path) -> list[str]:
    """Every file under `root` that a manifest should list, sorted."""
    found = []
    for folder, folders, files in os.walk(root):
        links = [name for name in folders if Path(folder, name).is_symlink()]
        folders[:] = [name for name in folders if name not in _IGNORED_NAMES]
        names = (name for name in files + links if name not in _IGNORED_NAMES)
        found += [Path(folder, name).relative_to(root).as_posix() for name in names]
    return sorted(set(found) - _UNLISTED_PATHS)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def measure_file(path: Path) -> File:
    return File(size=path.stat().st_size, sha256=sha256(path))


def measure_functions(description: mlprogram.Description) -> dict[str, Function]:
    return {
        name: Function(
            inputs={key: _feature(each) for key, each in signature.inputs.items()},
            outputs={key: _feature(each) for key, each in signature.outputs.items()},
            states={key: _feature(each) for key, each in signature.states.items()},
        )
        for name, signature in description.functions.items()
    }


def _feature(feature: mlprogram.Feature) -> Feature:
    entry = Feature(dtype=feature.dtype)
    if feature.shape is not None:
        entry["shape"] = list(feature.shape)
    if feature.ranges:
        entry["ranges"] = [list(bounds) for bounds in feature.ranges]
    if feature.enumerated:
        entry["enumerated"] = [list(shape) for shape in feature.enumerated]
    if feature.optional:
        entry["optional"] = True
    return entry


def minimum_os(description: mlprogram.Description) -> dict[str, str]:
    known = _OS_FOR_SPECIFICATION
    return known[min(max(description.specification_version, min(known)), max(known))]


def os_order(version: str) -> tuple[int, ...]:
    """A sort key under which "18" equals "18.0"."""
    return (*map(int, version.split(".")), 0, 0)[:3]


def content_digest(manifest: Manifest) -> str:
    """A digest of what decides a bundle's results: its packages, sidecars and tokenizers.

    A compiled model counts only if it has no package, so compiling keeps a bundle verified.
    """
    formats = (graph["formats"] for graph in manifest["graphs"].values())
    paths = {each.get("mlpackage") or each.get("mlmodelc", "") for each in formats}
    paths |= {*manifest.get("sidecars", {}), *manifest.get("tokenizers", {})}
    lines = (
        f"{entry['sha256']}  {path}\n"
        for path, entry in sorted(manifest["files"].items())
        if is_under(path, paths)
    )
    return hashlib.sha256("".join(lines).encode()).hexdigest()
