"""`create` and `edit`: the only two ways to change a bundle on disk. Both are atomic."""

import copy
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from bundle_spec.errors import BundleError
from bundle_spec.paths import user_path
from bundle_spec.spec import schema
from bundle_spec.spec.digests import declared_digest
from bundle_spec.spec.files import list_files
from bundle_spec.spec.manifest import (
    CHANGELOG,
    MANIFEST,
    Built,
    Manifest,
    Source,
    is_inside,
    is_under,
    license_files,
    new_manifest,
    read_manifest,
)
from bundle_spec.spec.models import minimum_os
from bundle_spec.strict_json import format_json, read_json
from bundle_spec.writing import atomic, identity, keeping
from bundle_spec.writing.draft import Draft
from bundle_spec.writing.ownership import Ownership
from mlprogram.types import StrPath

# An edit waits here, inside the bundle, where validators and uploads do not look.
_EDIT = ".cache/coreml-bundle-edit"

FIRST_VERSION = "1.0.0"


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What a bundle is made from, and with which `tools`. The `builder` is one of those."""

    builder: str
    sources: Mapping[str, Source]
    tools: Mapping[str, str]
    stand_in: bool = False


@contextmanager
def create(
    destination: StrPath,
    *,
    name: str,
    version: str | None = None,
    keep: Collection[str] = (),
    origin: Origin | None = None,
) -> Iterator[Draft]:
    """Write a new bundle beside `destination`, and move it into place whole.

    If the block raises or the process is killed, a bundle already there is left as it was.
    Otherwise a person's files are carried over, with the name and licences that they set, and the
    version unless one is given. The listed files under `keep` are in the draft from the start.
    The folder of another bundle, or of one with another `origin`, is refused.
    """
    root = user_path(destination).resolve()
    manifest = new_manifest(name, FIRST_VERSION if version is None else version)
    if origin:
        manifest["stand_in"] = origin.stand_in
        manifest["sources"], manifest["tools"] = {**origin.sources}, {**origin.tools}
    manifest["built"] = Built(by=origin.builder if origin else name, name=name, licenses=[])
    _check(manifest, root)
    with atomic.locked(root), atomic.replacing(root) as new:
        finish_edit(root)  # a pending edit must not apply to the new bundle
        old = Ownership(root, identity.existing_bundle(root))
        identity.require_same_bundle(root, old.manifest, manifest)
        if old.manifest:
            identity.keep_name(old.manifest, manifest)
            manifest["version"] = version or old.manifest["version"]
        draft = Draft(new, manifest)
        kept = _copy_kept(old, draft, keep)
        yield draft
        manifest = draft.manifest
        licenses = _merge_licenses(old, draft)
        draft.measure_files()
        for relative, entry in manifest["files"].items():
            if is_under(relative, keep):
                entry["added"] = True

        def may_go(path: str) -> bool:
            if path in kept:  # the draft's copy, edited or not, replaces it
                return not old.is_by_hand(path)
            return old.is_superseded(path) and path not in licenses and path != CHANGELOG

        removed = kept.difference(manifest["files"])
        keeping.carry_over(old, new, manifest, may_go=may_go, removed=removed)
        write_manifest(new, manifest, root)
        atomic.copy_modes(root, new)


def _merge_licenses(old: Ownership, draft: Draft) -> set[str]:
    """Keep the licences that a person set. Returns the texts that must come from the old bundle."""
    manifest = draft.manifest
    if "built" in manifest:
        manifest["built"]["licenses"] = identity.license_ids(manifest.get("licenses", []))
    is_set_by_hand = old.manifest is not None and identity.keep_licenses(old.manifest, manifest)
    texts = {path for path in license_files(manifest) & old.files.keys() if is_inside(path)}
    for path in texts if is_set_by_hand else ():
        # A notice says how this build was made, so the new one stands.
        if "notice" not in path.lower() and (old.root / path).is_file() and old.is_by_hand(path):
            (draft.folder / path).unlink(missing_ok=True)
    return {path for path in texts if not (draft.folder / path).exists()}


@contextmanager
def edit(bundle: StrPath, *, manifest: Manifest | None = None) -> Iterator[Draft]:
    """Change a bundle: files are staged, then moved in, and `bundle.json` is replaced last.

    If the process is killed while it moves them, the next to open the bundle finishes the job.
    A file that a person wrote or changed is set aside, rather than replaced or removed.
    `manifest` is where to start from in a folder that has no `bundle.json`.
    """
    root = user_path(bundle).resolve()
    if not root.is_dir() and not atomic.beside(root, "old").is_dir():  # the lock restores that
        raise BundleError(f"{bundle}: expected a bundle's folder, but there is no such folder.")
    with atomic.locked(root):
        finish_edit(root)
        if manifest is None or (root / MANIFEST).exists():
            manifest = read_manifest(root)
        old = Ownership(root, copy.deepcopy(manifest))
        draft = Draft(root / _EDIT / "files", manifest, base=root)
        try:
            yield draft
            draft.measure_files()
            dropped = keeping.make_room(
                old, draft.folder, draft.manifest, draft.removed, draft.amended
            )
            renew = draft.manifest != old.manifest and not old.is_by_hand(MANIFEST)
            write_manifest(draft.folder, draft.manifest, root, renew_digest=renew)
            atomic.copy_modes(root, draft.folder)
            plan = root / _EDIT / "plan"
            plan.write_text(format_json(dropped), encoding="utf-8")
            plan.rename(root / _EDIT / "dropped.json")  # this rename commits the edit
        finally:
            try:
                finish_edit(root)
            except KeyboardInterrupt:
                finish_edit(root)
                raise


def recover(root: Path) -> None:
    """Finish or undo the work of a killed writer, which is known by its leftover lock file."""
    if (root := root.resolve()).name and os.path.lexists(atomic.beside(root, "lock")):
        with suppress(BundleError, OSError), atomic.locked(root):
            finish_edit(root)


def _copy_kept(old: Ownership, draft: Draft, keep: Collection[str]) -> set[str]:
    """Copy the `keep` files and their schemas. A write to a link would change the old file."""
    present = set(list_files(old.root)) & old.published
    kept = {path for path in present if is_under(path, keep)}
    for relative in kept:
        shutil.copyfile(old.root / relative, draft.path(relative))
        if (schema_path := old.files[relative].get("schema")) in present:
            shutil.copyfile(old.root / schema_path, draft.path(schema_path))
            draft.use_schema(relative, schema_path)
    return kept


def write_manifest(
    folder: Path, manifest: Manifest, root: Path, *, renew_digest: bool = True
) -> None:
    """Write into `folder`, on its way to `root`. A person's changes keep their stale digest."""
    manifest["minimum_os"] = manifest["minimum_os"] or minimum_os()
    manifest["files"] = dict(sorted(manifest["files"].items()))
    if renew_digest:
        manifest["declared_digest"] = declared_digest(manifest)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MANIFEST).unlink(missing_ok=True)  # it may be a hard link to the older one
    (folder / MANIFEST).write_text(format_json(manifest), encoding="utf-8", newline="")
    _check(read_json(folder / MANIFEST), root)


def _check(manifest: Manifest, root: Path) -> None:
    """Nothing is written that could not be read back."""
    whole = {**manifest, "minimum_os": manifest["minimum_os"] or minimum_os()}
    for violation in schema.builtin_violations(whole, "bundle"):
        raise BundleError(
            f"{root}: not written, since {MANIFEST}#{violation.pointer} would break the spec: "
            f"{violation.message}."
        )


def finish_edit(root: Path) -> None:
    """Apply a staged edit if it was committed, and else discard it."""
    area = root / _EDIT
    if not area.is_dir():
        return
    if (area / "dropped.json").is_file():
        # First, and only once: a dropped name may be a new file's, in another case.
        for relative in filter(is_inside, read_json(area / "dropped.json")):
            atomic.remove_file(root, relative)
        (area / "dropped.json").rename(area / "moving")
    if (area / "moving").is_file():
        for relative in sorted(atomic.walk(area / "files")[0], key=lambda path: path == MANIFEST):
            (root / relative).parent.mkdir(parents=True, exist_ok=True)
            (area / "files" / relative).replace(root / relative)
    shutil.rmtree(area)
    with suppress(OSError):
        area.parent.rmdir()
