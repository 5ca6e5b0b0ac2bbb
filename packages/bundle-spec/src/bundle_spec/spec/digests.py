"""The digests that tie a recorded result to the files that it was recorded on."""

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping

from bundle_spec.spec.manifest import (
    MANIFEST,
    Comparison,
    File,
    Manifest,
    Replay,
    data_files,
    graphs_by_path,
    is_for_people,
    is_set_aside,
    is_under,
    license_files,
    model_folder,
    probe_files,
    source_of,
    tokenizer_folders,
)


def content_digest(manifest: Manifest) -> str:
    """A digest of what decides a bundle's results: its packages, sidecars and tokenizers.

    A compiled model counts only if it has no package, so compiling keeps a bundle verified.
    """
    paths = {source_of(graph) for graph in manifest["graphs"].values()}
    return _digest_under(manifest, paths | data_files(manifest))


def config_hashes(manifest: Manifest) -> dict[str, str]:
    """The hash of each file that an app or a replay reads, and `content_digest` leaves out.

    Under `bundle.json` is a hash of the manifest's fields that say how the graphs connect.
    """
    others = {"schemas", *data_files(manifest), *license_files(manifest)}
    hashes = {
        path: entry["sha256"]
        for path, entry in manifest["files"].items()
        if not (model_folder(path) or is_under(path, others) or is_for_people(path))
        and not (is_set_aside(path) or _is_added_by_a_tool(entry))
    }
    graphs = manifest["graphs"].items()
    connections = {
        "buckets": manifest.get("buckets", []),
        "graphs": {name: [source_of(graph), graph["default_function"]] for name, graph in graphs},
        "links": manifest.get("links", []),
        "sidecars": manifest.get("sidecars", {}),
    }
    return {MANIFEST: _json_digest(connections), **hashes}


def _is_added_by_a_tool(entry: File) -> bool:
    """Such as a voice, which comes and goes with no new verification."""
    return entry.get("added", False) and "schema" in entry and not entry.get("by_hand")


def sidecar_digest(manifest: Manifest) -> str:
    return _digest_under(manifest, manifest.get("sidecars", {}))


def replay_digest(manifest: Manifest) -> str:
    """A digest of what a replay runs: the probes, and the graphs in every format."""
    return _digest_under(manifest, {*graphs_by_path(manifest), *probe_files(manifest)})


def declared_digest(manifest: Manifest) -> str:
    """A digest of what a person may declare in a manifest, however the JSON is laid out."""
    skipped = ("declared_digest", "version", "files", "verification", "replays")
    fields = {key: value for key, value in manifest.items() if key not in skipped}
    fields["graphs"] = {
        name: {key: value for key, value in graph.items() if key != "functions"}
        for name, graph in manifest["graphs"].items()
    }
    return _json_digest(fields)


def changed_config(manifest: Manifest, since: Mapping[str, str] | None = None) -> list[str]:
    """What is changed or gone since the verification, if that recorded the config.

    An app reads files by name, so a new one counts only if it has a schema, or lies in a
    tokenizer's folder, where libraries look for templates and settings.
    """
    recorded = manifest["verification"].get("config") if "verification" in manifest else None
    if (then := since or recorded) is None:
        return []
    now, files = config_hashes(manifest), manifest["files"]
    folders = tokenizer_folders(manifest)
    read = {path for path in now if is_under(path, folders) or "schema" in files.get(path, {})}
    return sorted(path for path in then.keys() | read if then.get(path) != now.get(path))


def current_comparisons(manifest: Manifest) -> list[Comparison]:
    """The comparisons that were made with these very files."""
    verification = manifest.get("verification")
    if verification is None or verification["digest"] != content_digest(manifest):
        return []
    return [] if changed_config(manifest) else verification["comparisons"]


def is_verified(manifest: Manifest) -> bool:
    comparisons = current_comparisons(manifest)
    return bool(comparisons) and all(each["passed"] for each in comparisons)


def current_replays(manifest: Manifest) -> list[Replay]:
    return [each for each in manifest.get("replays", []) if is_current(manifest, each)]


def is_current(manifest: Manifest, run: Replay) -> bool:
    """Whether a replay ran these very files. One of spec 1.0 did not read the sidecars."""
    if run["digest"] != replay_digest(manifest):
        return False
    return "sidecar_digest" not in run or run["sidecar_digest"] == sidecar_digest(manifest)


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


def _digest_under(manifest: Manifest, paths: Collection[str]) -> str:
    return _digest(_under(manifest["files"], paths).items())


def _json_digest(value: object) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _digest(files: Iterable[tuple[str, File]]) -> str:
    """The SHA-256 of what `sha256sum` prints for the files, in the order of their paths."""
    lines = (f"{entry['sha256']}  {path}\n" for path, entry in sorted(files))
    return hashlib.sha256("".join(lines).encode(errors="backslashreplace")).hexdigest()
