"""The fields of a manifest that are read off the files rather than declared."""

import hashlib
import json
import os
import re
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import mlprogram
from bundle_spec.errors import BundleError
from bundle_spec.manifest import (
    CARD,
    MANIFEST,
    Comparison,
    Feature,
    File,
    Function,
    Manifest,
    Replay,
    fold,
    is_under,
    probe_files,
    source_of,
)
from mlprogram.reader.compiled import is_compiled
from mlprogram.reader.package import Package

# Decoding every op takes about half a second for each MiB of program.
MAX_DECODED_BYTES = 2**20

# Version control, download caches, Finder and Python leave these. The model card is for people.
_IGNORED_NAMES = {".git", ".gitattributes", ".cache", ".ds_store", "__pycache__"}
_UNLISTED_PATHS = {MANIFEST, CARD}
_INVISIBLE = re.compile(r"[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")  # HFS+ skips these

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
    folders = [""] if root.is_dir() else []
    for folder in folders:
        with os.scandir(root / folder) as entries:
            for entry in entries:
                if _is_ignored(entry.name):
                    continue
                if any("\ud800" <= each <= "\udfff" for each in entry.name):
                    raise BundleError(
                        f"{entry.path}: its name cannot be read as UTF-8. "
                        "Rename it or, if the locale is at fault, set PYTHONUTF8=1."
                    )
                if entry.is_dir(follow_symlinks=False):
                    folders.append(f"{folder}{entry.name}/")
                else:
                    found.append(folder + entry.name)
    return sorted(set(found) - _UNLISTED_PATHS)


def is_listable(relative: str) -> bool:
    return relative not in _UNLISTED_PATHS and not any(map(_is_ignored, relative.split("/")))


def _is_ignored(name: str) -> bool:
    """In any spelling, since `.GIT/config` is git's own file on a Mac."""
    return fold(_INVISIBLE.sub("", name)) in _IGNORED_NAMES


def sha256(path: Path, *, stop: threading.Event | None = None) -> str:
    digest = hashlib.sha256()
    # Large reads, since a thread waits for the interpreter lock after each one.
    buffer = memoryview(bytearray(min(2**23, path.stat().st_size + 1)))
    with path.open("rb", buffering=0) as file:
        while (count := file.readinto(buffer)) and not (stop and stop.is_set()):
            digest.update(buffer[:count])
    return digest.hexdigest()


@contextmanager
def hashing(root: Path, paths: Sequence[str]) -> Iterator[Iterator[tuple[str, str]]]:
    """Each path with its SHA-256. Other threads start on them at once, and stop with the block."""
    stop = threading.Event()
    pool = ThreadPoolExecutor(min(4, os.cpu_count() or 1))
    try:
        yield zip(paths, pool.map(lambda path: sha256(root / path, stop=stop), paths), strict=True)
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)


def measure_files(root: Path, paths: Sequence[str]) -> dict[str, File]:
    for path in paths:
        if not (root / path).is_file():
            raise BundleError(
                f"{root / path}: expected a file, found a link or a device. Remove it."
            )
    with hashing(root, paths) as hashes:
        return {path: File(size=(root / path).stat().st_size, sha256=each) for path, each in hashes}


def describe(model: Path, *, check: bool = False) -> mlprogram.Description:
    """As `mlprogram.describe`, in little memory. Of a large program, only weights are checked."""
    if is_compiled(model):
        return mlprogram.describe(model, check=check)
    package = Package(model, weights_only=True)
    if check and package.model_file.stat().st_size <= MAX_DECODED_BYTES:
        package = Package(model)
    for name in package.description.functions if check else ():
        package.function(name)
    return package.description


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


def minimum_os(specification_version: int = 0) -> dict[str, str]:
    """The first systems that load a model. By default, the first that load any ML Program."""
    known = _OS_FOR_SPECIFICATION
    return dict(known[min(max(specification_version, min(known)), max(known))])


def raise_minimum_os(manifest: Manifest, description: mlprogram.Description) -> None:
    declared = manifest["minimum_os"]
    for system, needed in minimum_os(description.specification_version).items():
        declared[system] = max(declared.get(system, "0"), needed, key=os_order)


def os_order(version: str) -> tuple[int, ...]:
    """A sort key under which "18" equals "18.0"."""
    return (*map(int, version.split(".")), 0, 0)[:3]


def content_digest(manifest: Manifest) -> str:
    """A digest of what decides a bundle's results: its packages, sidecars and tokenizers.

    A compiled model counts only if it has no package, so compiling keeps a bundle verified.
    """
    paths = {source_of(graph) for graph in manifest["graphs"].values()}
    paths |= {*manifest.get("sidecars", {}), *manifest.get("tokenizers", {})}
    return _digest(_under(manifest["files"], paths).items())


def replay_digest(manifest: Manifest) -> str:
    """A digest of what a replay runs: the probes, and the graphs in every format."""
    paths = {path for graph in manifest["graphs"].values() for path in graph["formats"].values()}
    return _digest(_under(manifest["files"], paths | probe_files(manifest)).items())


def declared_digest(manifest: Manifest) -> str:
    """A digest of what a person may declare in a manifest, however the JSON is laid out."""
    skipped = ("declared_digest", "version", "files", "verification", "replays")
    fields = {key: value for key, value in manifest.items() if key not in skipped}
    fields["graphs"] = {
        name: {key: value for key, value in graph.items() if key != "functions"}
        for name, graph in manifest["graphs"].items()
    }
    text = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def current_comparisons(manifest: Manifest) -> list[Comparison]:
    """The comparisons that were made with these very files."""
    verification = manifest.get("verification")
    if verification is None or verification["digest"] != content_digest(manifest):
        return []
    return verification["comparisons"]


def is_verified(manifest: Manifest) -> bool:
    comparisons = current_comparisons(manifest)
    return bool(comparisons) and all(each["passed"] for each in comparisons)


def current_replays(manifest: Manifest) -> list[Replay]:
    digest = replay_digest(manifest)
    return [each for each in manifest.get("replays", []) if each["digest"] == digest]


def package_digest(manifest: Manifest, package: str) -> str:
    """A digest of what the compiler reads. It leaves out the index, which coremltools rewrites."""
    files = _under(manifest["files"], {f"{package}/Data"})
    return _digest((path.removeprefix(f"{package}/"), entry) for path, entry in files.items())


def is_stale(manifest: Manifest, graph: str) -> bool:
    """Whether a graph's compiled model was made from another package than the one beside it."""
    entry = manifest["graphs"][graph]
    package, compiled = entry["formats"].get("mlpackage"), entry["formats"].get("mlmodelc")
    if package is None or compiled is None:
        return False
    if "compiled_from" in entry:
        return entry["compiled_from"] != package_digest(manifest, package)
    # Somebody else compiled it. Apple's compiler copies weight files as they are.
    weights = _under(manifest["files"], {f"{compiled}/weights"}).values()
    sources = {file["sha256"] for file in _under(manifest["files"], {package}).values()}
    return any(file["sha256"] not in sources for file in weights)


def _under(files: Mapping[str, File], paths: Collection[str]) -> dict[str, File]:
    return {path: entry for path, entry in files.items() if is_under(path, paths)}


def _digest(files: Iterable[tuple[str, File]]) -> str:
    """The SHA-256 of what `sha256sum` prints for the files, in the order of their paths."""
    lines = (f"{entry['sha256']}  {path}\n" for path, entry in sorted(files))
    return hashlib.sha256("".join(lines).encode(errors="backslashreplace")).hexdigest()
