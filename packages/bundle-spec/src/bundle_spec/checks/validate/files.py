"""The listed files are the files on disk, and every path in the manifest leads to one."""

from collections.abc import Iterable, Iterator

from bundle_spec.checks.validate.subject import Subject, at, dangling
from bundle_spec.spec.files import is_listable
from bundle_spec.spec.manifest import (
    Manifest,
    fold,
    is_inside,
    model_folder,
    model_folders,
    name_clashes,
)
from bundle_spec.spec.privacy import Privacy
from bundle_spec.spec.rules import broken
from mlprogram import Finding


def check_listing(subject: Subject) -> Iterator[Finding]:
    files, present = subject.manifest["files"], set(subject.present)
    variants, expected = subject.variant_copy
    if variants:
        yield broken("variant-copy", ".", f"checked as a copy of {', '.join(variants)}")
    yield from _clashes(files)

    unlisted = {fold(path): path for path in subject.present if path not in files}
    renamed = set()
    for path in sorted(expected - present):
        if not _is_allowed(path):
            yield _outside(at("files", path), path)
        elif other := unlisted.get(fold(path)):
            renamed.add(other)
            yield broken("file-name", path, expected=ascii(path), found=ascii(other))
        else:
            yield broken(
                "file-missing", path, expected=_bytes(files[path]["size"]), found="nothing"
            )
    for path in sorted(present - files.keys() - renamed):
        yield broken("file-unlisted", path, expected="nothing", found="a file")
    yield from _clashes(present)
    privacy = Privacy(subject.root)
    for path, reason in privacy.listed_but_private(subject.manifest).items():
        yield broken("file-private", path, f"it is listed, though {reason}")
    others = (path for path in subject.others if not privacy.why_private(path))
    for path in dict.fromkeys(model_folder(path) or path for path in others):
        yield broken("file-not-published", path)

    for path in sorted(subject.readable & files.keys()):
        listed, found = files[path]["size"], (subject.root / path).stat().st_size
        if found != listed:
            yield broken("file-size", path, expected=_bytes(listed), found=_bytes(found))


def worth_hashing(subject: Subject) -> list[str]:
    """A file of the wrong size is known to be wrong already."""
    return [
        path
        for path, entry in subject.manifest["files"].items()
        if path in subject.readable and (subject.root / path).stat().st_size == entry["size"]
    ]


def check_hashes(subject: Subject, hashes: Iterable[tuple[str, str]]) -> Iterator[Finding]:
    for path, found in hashes:
        if found != (listed := subject.manifest["files"][path]["sha256"]):
            yield broken("file-hash", path, expected=listed, found=found)


def check_references(subject: Subject) -> Iterator[Finding]:
    manifest = subject.manifest
    for where, path, known in _references(manifest, subject.listed):
        if not _is_allowed(path):
            yield _outside(where, path)
        elif not known:
            yield dangling(where, f"listed {path}")
    for name, variant in manifest.get("variants", {}).items():
        for index, path in enumerate(variant["paths"]):
            if (model := model_folder(path)) and model not in variant["paths"]:
                where = at("variants", name, "paths", index)
                yield broken("variant-incomplete", where, expected=model, found=path)


def _references(manifest: Manifest, listed: set[str]) -> Iterator[tuple[str, str, bool]]:
    """Each path outside the list of files: where it stands, and whether it leads to something."""
    files, models = manifest["files"], model_folders(manifest["files"])
    for name, graph in manifest["graphs"].items():
        for format, path in graph["formats"].items():
            yield at("graphs", name, "formats", format), path, path in models
    for name, variant in manifest.get("variants", {}).items():
        for index, path in enumerate(variant["paths"]):
            if is_listable(path):  # naming bundle.json is needless, but no fault
                yield at("variants", name, "paths", index), path, path in listed
    for index, terms in enumerate(manifest.get("licenses", [])):
        for position, path in enumerate(terms["files"]):
            # A missing licence has its own rule.
            yield at("licenses", index, "files", position), path, True
    for path, entry in files.items():
        if "schema" in entry:
            yield at("files", path, "schema"), entry["schema"], entry["schema"] in files
    for path, sidecar in manifest.get("sidecars", {}).items():
        yield at("sidecars", path), path, path in files or "inside" in sidecar
    for path in manifest.get("tokenizers", {}):
        yield at("tokenizers", path), path, path in files
    for index, path in enumerate(manifest.get("probes", [])):
        yield at("probes", index), path, path in files


def _is_allowed(path: str) -> bool:
    return is_inside(path) and is_listable(path)


def _outside(where: str, path: str) -> Finding:
    return broken("path-outside", where, expected="a path within the bundle", found=path)


def _clashes(paths: Iterable[str]) -> Iterator[Finding]:
    for group in name_clashes(paths):
        found = " and ".join(map(ascii, group))
        yield broken("file-name-clash", group[0], expected="one spelling", found=found)


def _bytes(size: int) -> str:
    return f"{size:,} bytes"
