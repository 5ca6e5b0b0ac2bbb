"""Which files an app downloads, and which of them a folder is meant to hold."""

from collections.abc import Set

from bundle_spec.errors import BundleError
from bundle_spec.spec.manifest import Manifest, is_under, license_files, probe_data, probe_files


def variant_files(manifest: Manifest, variant: str) -> set[str]:
    """A variant's listed files, with required formats, licences and what validation needs."""
    variants, files = manifest.get("variants", {}), manifest["files"]
    if variant not in variants:
        known = ", ".join(variants) or "none"
        raise BundleError(f"{manifest['name']}: no variant {variant!r}. It has: {known}.")
    paths = {*variants[variant]["paths"]}
    required = manifest.get("required_formats", [])
    for formats in (graph["formats"] for graph in manifest["graphs"].values()):
        if any(is_under(path, paths) for path in formats.values()):
            paths |= {formats[format] for format in required if format in formats}
    paths |= license_files(manifest)
    chosen = {path for path in files if is_under(path, paths)}
    chosen |= {probe_data(probe) for probe in manifest.get("probes", []) if probe in chosen}
    for path, sidecar in manifest.get("sidecars", {}).items():
        graph = manifest["graphs"].get(sidecar["inside"]["graph"]) if "inside" in sidecar else None
        is_held = graph and any(is_under(model, paths) for model in graph["formats"].values())
        if (path in chosen or is_held) and "scales" in sidecar:
            chosen.add(sidecar["scales"]["path"])
    if schemas := {files[path]["schema"] for path in chosen if "schema" in files.get(path, {})}:
        # A schema may refer to the ones beside it.
        chosen |= schemas | {path for path in files if is_under(path, {"schemas"})}
    return chosen & files.keys()


def identify(manifest: Manifest, present: Set[str]) -> tuple[list[str], set[str]]:
    """The variants that a folder is a copy of, and the files that it should therefore have.

    That is the smallest choice which explains every file present. No variants means the whole.
    """
    whole = set(manifest["files"])
    have = whole & present
    each = {name: variant_files(manifest, name) for name in manifest.get("variants", {})}
    choices = [[name] for name in each] + [[name for name in each if each[name] <= have]]
    best: tuple[list[str], set[str]] = [], whole
    for names in filter(None, choices):
        files = set[str]().union(*(each[name] for name in names))
        if (have - files) & probe_files(manifest):  # a copy may add the probes, to be replayed
            files |= probe_files(manifest) & whole
        if have <= files and len(files) < len(best[1]):
            best = names, files
    return best
