"""The only two ways in which a bundle on disk changes."""

import logging
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bundle_spec import folders, measure, schema
from bundle_spec.draft import Draft
from bundle_spec.errors import BundleError, FileError
from bundle_spec.manifest import (
    MANIFEST,
    Manifest,
    is_inside,
    is_under,
    new_manifest,
    read_manifest,
)
from bundle_spec.paths import user_path
from bundle_spec.textfile import format_json, read_json
from mlprogram.reader.package import StrPath

_log = logging.getLogger(__name__)

# An edit waits here, inside the bundle, where validators and uploads do not look.
_EDIT = ".cache/coreml-bundle-edit"


@contextmanager
def create(
    destination: StrPath, *, name: str, version: str, keep: Collection[str] = ()
) -> Iterator[Draft]:
    """Write a new bundle beside `destination`, and move it into place whole.

    If the block raises or the process is killed, a bundle already there is left as it was.
    Otherwise the files that a person added to it are carried over. So are the files and folders
    named in `keep`, which are in the draft from the start.
    """
    root = user_path(destination).resolve()
    manifest = new_manifest(name, version)
    _check(manifest, root)
    with folders.locked(root), folders.replacing(root) as new:
        old = replaceable(root)
        draft = Draft(new, manifest)
        kept = _copy_kept(root, old, draft, keep)
        yield draft
        draft.measure_files()
        carried = folders.carry_over(root, new, owned=built_files(old) | kept)
        added = [path for path in carried if measure.is_listable(path) and (new / path).is_file()]
        for relative, entry in measure.measure_files(new, added).items():
            _log.info("Kept %s, which was added by hand, as part of the bundle.", relative)
            draft.manifest["files"][relative] = {**entry, "added": True}
        _write_manifest(draft, root)


@contextmanager
def edit(bundle: StrPath, *, manifest: Manifest | None = None) -> Iterator[Draft]:
    """Change a bundle: files are staged, then moved in, and `bundle.json` is replaced last.

    If the process is killed while it moves them, the next to open the bundle finishes the job.
    `manifest` is where to start from in a folder that has no `bundle.json`.
    """
    root = user_path(bundle).resolve()
    if not root.is_dir() and not folders.beside(root, "old").is_dir():  # the lock restores that
        raise BundleError(f"{bundle}: expected a bundle's folder, but there is no such folder.")
    with folders.locked(root):
        _finish_edit(root)
        if manifest is None or (root / MANIFEST).exists():
            manifest = read_manifest(root)
        before = set(manifest["files"])
        draft = Draft(root / _EDIT / "files", manifest, base=root)
        try:
            yield draft
            draft.measure_files()
            _write_manifest(draft, root)
            dropped = [p for p in before - set(manifest["files"]) if is_under(p, draft.removed)]
            plan = root / _EDIT / "plan"
            plan.write_text(format_json(dropped), encoding="utf-8")
            plan.rename(root / _EDIT / "dropped.json")  # from here on, the edit happens
        finally:
            try:
                _finish_edit(root)
            except KeyboardInterrupt:
                _finish_edit(root)
                raise


def recover(root: Path) -> None:
    """Finish or undo what a killed writer began. Only such a one leaves a lock that is not held."""
    if (root := root.resolve()).name and os.path.lexists(folders.beside(root, "lock")):
        with suppress(BundleError, OSError), folders.locked(root):
            _finish_edit(root)


def replaceable(root: Path) -> Manifest | None:
    """The bundle at `root`, or None if nothing is there. Anything else must not be replaced.

    Hold the lock: an edit that was cut off is finished first, so that it cannot land on the new.
    """
    _finish_edit(root)
    if not root.exists() or (root.is_dir() and {p.name for p in root.iterdir()} <= {".DS_Store"}):
        return None
    reason = ""
    if (root / MANIFEST).is_file():
        try:
            return read_manifest(root)
        except (BundleError, FileError) as error:
            reason = f" ({error})"
    raise BundleError(
        f"{root}: it exists and is not a bundle{reason}. Choose a new or empty folder."
    )


def built_files(manifest: Manifest | None) -> set[str]:
    """The files that a tool made, and that a newer bundle therefore takes the place of."""
    files = manifest["files"] if manifest else {}
    return {MANIFEST, *(path for path, entry in files.items() if not entry.get("added"))}


def _copy_kept(root: Path, old: Manifest | None, draft: Draft, keep: Collection[str]) -> set[str]:
    """Copy, and not link, since the caller may write over them. Their schemas come along."""
    present = set(measure.list_files(root))
    kept = {path for path in present if is_under(path, keep)}
    for relative in kept:
        shutil.copyfile(root / relative, draft.path(relative))
        entry = old["files"].get(relative) if old else None
        if entry and entry.get("schema") in present:
            shutil.copyfile(root / entry["schema"], draft.path(entry["schema"]))
            draft.use_schema(relative, entry["schema"])
    return kept


def _write_manifest(draft: Draft, root: Path) -> None:
    draft.manifest["minimum_os"] = draft.manifest["minimum_os"] or measure.minimum_os()
    draft.manifest["files"] = dict(sorted(draft.manifest["files"].items()))
    draft.write_text(MANIFEST, format_json(draft.manifest))
    _check(read_json(draft.folder / MANIFEST), root)


def _check(manifest: Manifest, root: Path) -> None:
    """Nothing is written that could not be read back."""
    whole = {**manifest, "minimum_os": manifest["minimum_os"] or measure.minimum_os()}
    for violation in schema.violations(whole, schema.builtin("bundle")):
        raise BundleError(
            f"{root}: not written, since {MANIFEST}#{violation.pointer} would break the spec: "
            f"{violation.message}."
        )


def _finish_edit(root: Path) -> None:
    """Move in an edit that is whole, and throw away one that is not."""
    area = root / _EDIT
    if not area.is_dir():
        return
    if (area / "dropped.json").is_file():
        staged = [path for path in (area / "files").rglob("*") if not path.is_dir()]
        for source in sorted(staged, key=lambda path: path == area / "files" / MANIFEST):
            target = root / source.relative_to(area / "files")
            target.parent.mkdir(parents=True, exist_ok=True)
            source.replace(target)
        for relative in filter(is_inside, read_json(area / "dropped.json")):
            folders.remove_file(root, relative)
    shutil.rmtree(area)
    with suppress(OSError):
        area.parent.rmdir()
