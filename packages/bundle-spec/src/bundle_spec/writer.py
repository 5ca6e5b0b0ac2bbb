"""The only two ways in which a bundle on disk changes."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bundle_spec.draft import Draft
from bundle_spec.errors import BundleError
from bundle_spec.manifest import MANIFEST, is_under, new_manifest, path_in, read_manifest
from bundle_spec.textfile import format_json
from mlprogram.reader.package import StrPath


@contextmanager
def create(destination: StrPath, *, name: str, version: str) -> Iterator[Draft]:
    """Write a new bundle beside `destination`, and move it into place whole.

    If the block raises, a bundle already there is left as it was.
    """
    root = Path(destination).resolve()
    if (
        root.exists()
        and not (root / MANIFEST).is_file()
        and (root.is_file() or any(root.iterdir()))
    ):
        raise BundleError(f"{root}: it exists and is not a bundle. Choose a new or empty folder.")
    with _workspace(root) as scratch:
        draft = Draft(scratch / "new", new_manifest(name, version))
        yield draft
        draft.measure_files()
        draft.write_text(MANIFEST, format_json(draft.manifest))
        if root.exists():
            root.rename(scratch / "old")
        draft.folder.rename(root)


@contextmanager
def edit(bundle: StrPath) -> Iterator[Draft]:
    """Change a bundle: files are staged, then moved in, and `bundle.json` is replaced last."""
    root = Path(bundle).resolve()
    with _workspace(root) as scratch:
        draft = Draft(scratch / "new", read_manifest(root))
        yield draft
        staged = draft.measure_files()
        files = draft.manifest["files"]
        dropped = [path for path in set(files) - set(staged) if is_under(path, draft.removed)]
        for relative in dropped:
            del files[relative]
        draft.write_text(MANIFEST, format_json(draft.manifest))
        for relative in [*staged, MANIFEST]:
            (root / relative).parent.mkdir(parents=True, exist_ok=True)
            (draft.folder / relative).replace(root / relative)
        for relative in dropped:
            path_in(root, relative).unlink(missing_ok=True)


@contextmanager
def _workspace(root: Path) -> Iterator[Path]:
    """A scratch folder on the bundle's file system, held by one writer at a time."""
    from filelock import FileLock, Timeout

    root.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(root.with_name(f".{root.name}.lock"), timeout=0).acquire()
    except Timeout:
        raise BundleError(f"{root}: another process is writing it. Wait for that one.") from None
    with lock:
        scratch = Path(tempfile.mkdtemp(dir=root.parent, prefix=f".{root.name}.staging-"))
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
