"""Whether an app that was written for one bundle works with another."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from bundle_spec.checks.diff import data, graphs, snapshot
from bundle_spec.checks.diff.settings import Settings
from bundle_spec.checks.diff.snapshot import Snapshot
from bundle_spec.checks.lint import single_model
from bundle_spec.errors import BundleError, HubError
from bundle_spec.hub.locate import is_on_hub, locate, require_model
from bundle_spec.hub.remote import DEFAULT_BRANCH, Remote, parse_address
from bundle_spec.spec.manifest import MANIFEST, Manifest
from bundle_spec.spec.models import os_order
from bundle_spec.spec.rules import broken, is_blocking
from bundle_spec.spec.variants import variant_files
from mlprogram import Finding
from mlprogram.types import StrPath


@dataclass(frozen=True, kw_only=True)
class Diff:
    """`download_bytes` is what a copy of the old bundle lacks. Each variant has its own figure."""

    compatible: bool
    download_bytes: int
    variant_download_bytes: Mapping[str, int]
    findings: tuple[Finding, ...]


def diff(old: StrPath, new: StrPath) -> Diff:
    """Compare two bundles. Neither needs a `bundle.json`, and no weights are downloaded.

    Two single models are compared as two versions of one, whatever their names and formats.
    """
    with TemporaryDirectory() as scratch:
        before, after = _open_both(old, new, Path(scratch))
        findings = tuple(compare(before, after))
        manifest = after.manifest_file()
        extra = manifest["size"] if manifest and manifest != before.manifest_file() else 0
    a, b = before.manifest, after.manifest
    by_variant = {}
    for name in b.get("variants", {}):
        had = variant_files(a, name) if name in a.get("variants", {}) else a["files"]
        by_variant[name] = extra + _download(a, had, b, variant_files(b, name))
    return Diff(
        compatible=not any(map(is_blocking, findings)),
        download_bytes=extra + _download(a, a["files"], b, b["files"]),
        variant_download_bytes=by_variant,
        findings=findings,
    )


def compare(old: Snapshot, new: Snapshot) -> list[Finding]:
    settings = Settings(old, new)
    checks = (data.check_files, graphs.check_graphs, data.check_contents)
    findings = [finding for check in checks for finding in check(old, new, settings)]
    return list(dict.fromkeys([*findings, *_check_declarations(old, new)]))


def _open_both(old: StrPath, new: StrPath, scratch: Path) -> tuple[Snapshot, Snapshot]:
    first, second = single_model(old), single_model(new)
    if first and second:
        name = snapshot.name_of(first)
        return snapshot.of_model(first, name), snapshot.of_model(second, name)
    if first or second:
        raise BundleError(
            f"{old} and {new}: expected two bundles or two models, found one of each."
        )
    return _open(old, scratch / "old"), _open(new, scratch / "new")


def _open(bundle: StrPath, scratch: Path) -> Snapshot:
    opened = None
    if is_on_hub(bundle):
        repository, revision = parse_address(str(bundle))
        remote = Remote(repository)
        try:
            commit = remote.head(revision or DEFAULT_BRANCH, patient=False).commit
        except HubError:
            pass  # `locate` has a copy for when the Hub is out of reach, or says what is wrong
        else:
            opened = snapshot.HubCommit(remote, commit, scratch).snapshot()
    opened = opened or snapshot.of_folder(locate(bundle, undeclared=require_model))
    if not opened.declared and not opened.manifest["graphs"]:
        raise BundleError(f"{bundle}: expected a bundle, but it has no {MANIFEST} and no model.")
    return opened


def _download(old: Manifest, had: Collection[str], new: Manifest, wanted: Collection[str]) -> int:
    held = {(path, old["files"][path]["sha256"]) for path in had}
    files = new["files"]
    return sum(files[path]["size"] for path in wanted if (path, files[path]["sha256"]) not in held)


def _check_declarations(old: Snapshot, new: Snapshot) -> Iterator[Finding]:
    a, b = old.manifest, new.manifest
    for system, before in a["minimum_os"].items():
        after = b["minimum_os"].get(system, before)
        if os_order(after) > os_order(before):
            yield broken("os-raised", f"minimum_os/{system}", expected=before, found=after)
    if not (old.declared and new.declared):
        return
    for name, dimension in a.get("dimensions", {}).items():
        if (value := b.get("dimensions", {}).get(name, dimension)["value"]) != dimension["value"]:
            where = f"dimensions/{name}"
            yield broken(
                "setting-changed", where, "changed", expected=dimension["value"], found=value
            )
    for name, graph in a["graphs"].items():
        before, after = graph["compute_units"], b["graphs"].get(name, graph)["compute_units"]
        if before != after:
            where = f"graphs/{name}/compute_units"
            yield broken("setting-changed", where, "changed", expected=before, found=after)
