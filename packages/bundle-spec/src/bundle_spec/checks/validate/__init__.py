"""Checks a manifest against its schema and against what is on disk."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from bundle_spec.checks.validate import data, files, graphs, records, relations
from bundle_spec.checks.validate.subject import Subject
from bundle_spec.hub.locate import locate, require_model
from bundle_spec.spec import schema
from bundle_spec.spec.files import hashing, measure_files
from bundle_spec.spec.manifest import (
    MANIFEST,
    File,
    model_folder,
    model_folders,
    new_manifest,
    read_unchecked,
)
from bundle_spec.spec.privacy import Privacy
from bundle_spec.spec.rules import broken
from bundle_spec.writing.survey import survey
from mlprogram import Finding
from mlprogram.types import StrPath

# Each check, and the fields that it reads. It runs unless one of those breaks the schema.
_LISTING = "files variants licenses probes sidecars required_formats"
_CHECKS: dict[Callable[[Subject], Iterator[Finding]], str] = {
    files.check_listing: _LISTING,
    files.check_references: f"{_LISTING} graphs tokenizers",
    graphs.check_models: "graphs minimum_os",
    graphs.check_formats: "graphs files required_formats",
    relations.check_dimensions: "graphs files sidecars tokenizers dimensions buckets",
    relations.check_links: "graphs links",
    data.check_json: "files tokenizers probes",
    data.check_indexes: "files indexes",
    data.check_sidecars: "sidecars",
    data.check_tokenizers: "tokenizers dimensions",
    data.check_probes: "probes graphs links sidecars",
    records.check_licenses: "files licenses",
    records.check_verification: f"{_LISTING} graphs tokenizers links buckets verification",
}


def validate(bundle: StrPath, *, quick: bool = False) -> list[Finding]:
    """Every fault in a bundle. It is valid if none has the severity "error".

    `quick` skips the hashes. A folder with no `bundle.json` is checked as far as it can be.
    """
    root = locate(bundle, undeclared=require_model)
    if not (root / MANIFEST).exists():
        return _validate_undeclared(root)
    manifest = read_unchecked(root)
    findings, faulty = _check_schema(manifest)
    if not isinstance(manifest, dict):
        return findings
    if (root / MANIFEST).is_symlink():
        findings.append(broken("file-symlink", MANIFEST, expected="a real file", found="a link"))
    if "graphs" in faulty:  # the list of files can be checked without them
        manifest["graphs"] = {}
    subject = Subject(root, manifest)
    findings += subject.unusable
    hashed = [] if quick or "files" in faulty else files.worth_hashing(subject)
    with hashing(root, hashed) as hashes:  # on other threads, while the checks run
        for check, fields in _CHECKS.items():
            if faulty.isdisjoint(fields.split()):
                findings += check(subject)
        findings += files.check_hashes(subject, hashes)
    return list(dict.fromkeys(findings))


def _check_schema(manifest: Any) -> tuple[list[Finding], set[str]]:
    """What breaks the schema, and the top-level fields where it does."""
    violations = schema.builtin_violations(manifest, "bundle")
    faulty = {each.pointer.split("/")[1] for each in violations if each.pointer}
    if isinstance(manifest, dict):
        faulty |= set(schema.builtin("bundle")["required"]) - set(manifest)
    return [each.finding("manifest-schema", MANIFEST) for each in violations], faulty


def _validate_undeclared(root: Path) -> list[Finding]:
    """Check a folder against the manifest that `init` would write for it."""
    manifest = new_manifest(root.name, "0.0.0")
    for path in Privacy(root).publishable():
        manifest["files"][path] = File(size=(root / path).lstat().st_size, sha256="")
    subject = Subject(root, manifest)
    damaged = model_folders(fault.where for fault in subject.unusable)
    usable = sorted(path for path in subject.readable if model_folder(path) not in damaged)
    unread = survey(manifest, usable, lambda relative: root / relative)
    # Only weights are hashed, since they tell whether a compiled model is stale.
    pairs = (each["formats"] for each in manifest["graphs"].values() if len(each["formats"]) > 1)
    paired = {path for formats in pairs for path in formats.values()}
    weights = [path for path in usable if model_folder(path) in paired and "/weights/" in path]
    manifest["files"] |= measure_files(root, weights)

    findings = [broken("manifest-missing", MANIFEST), *subject.unusable]
    if not manifest["graphs"]:
        findings.append(broken("graph-none", ".", expected="a Core ML model", found="none"))
    findings += [
        broken("sidecar-layout", path, subject.explain(error, path))
        for path, error in unread
        if path.endswith(".npy")
    ]
    return findings + [finding for check in _CHECKS for finding in check(subject)]
