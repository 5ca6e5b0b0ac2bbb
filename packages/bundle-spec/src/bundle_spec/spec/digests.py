"""The digests that tie a recorded result to the files that it was recorded on."""

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping

from bundle_spec.spec.manifest import (
    Comparison,
    File,
    Manifest,
    Replay,
    is_under,
    probe_files,
    source_of,
)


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
