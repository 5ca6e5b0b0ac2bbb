"""Replacing a folder whole: one writer at a time, and never half of each."""

import ctypes
import filecmp
import logging
import os
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bundle_spec.errors import BundleError
from bundle_spec.manifest import CARD, lineage

_log = logging.getLogger(__name__)


@contextmanager
def locked(root: Path, *, wait: bool = False) -> Iterator[None]:
    """Keep other writers out. The system frees the lock if this process is killed."""
    from filelock import FileLock, Timeout

    root.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(beside(root, "lock"), timeout=-1 if wait else 0).acquire()
    except Timeout:
        raise BundleError(f"{root}: another process is writing it. Wait for that one.") from None
    with lock:
        try:
            _restore(root)
            yield
        finally:
            with suppress(OSError):  # filelock starts again if its file is gone once it has it
                beside(root, "lock").unlink()


def beside(root: Path, purpose: str) -> Path:
    return root.with_name(f".{root.name}.{purpose}")


@contextmanager
def replacing(root: Path) -> Iterator[Path]:
    """An empty folder, which becomes `root` unless the block raises. Hold the lock around it."""
    if os.path.ismount(root):
        raise BundleError(f"{root}: a mount point cannot be replaced. Choose a folder inside it.")
    new = beside(root, "staging")
    shutil.rmtree(new, ignore_errors=True)  # what a killed writer left
    new.mkdir()
    try:
        yield new
        is_inside = Path.cwd().is_relative_to(root)
        if not root.exists():
            new.rename(root)
        elif not _exchange(new, root):
            root.rename(beside(root, "old"))
            new.rename(root)
        if is_inside:
            os.chdir(root)
            _log.warning("The folder you are in was replaced. Enter it again: cd %s", root)
    finally:
        _restore(root)
        shutil.rmtree(new, ignore_errors=True)


def _restore(root: Path) -> None:
    """Undo or finish a replacement that was stopped between its two renames."""
    old = beside(root, "old")
    if old.exists() and not root.exists():
        old.rename(root)
    shutil.rmtree(old, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, if the system and the file system can."""
    a, b = os.fsencode(first), os.fsencode(second)
    swap, here = 2, -100  # RENAME_SWAP or RENAME_EXCHANGE, and Linux's AT_FDCWD
    with suppress(AttributeError, OSError, TypeError):
        system = ctypes.CDLL(None)
        if sys.platform == "darwin":
            return system.renamex_np(a, b, swap) == 0
        return system.renameat2(here, a, here, b, swap) == 0
    return False


def carry_over(old: Path, new: Path, *, owned: Collection[str]) -> list[str]:
    """Give `new` whatever `old` holds beyond the `owned` files, and return the paths it got.

    A person's model card wins over a new one. Any other file in the way is kept under another name.
    """
    carried = []
    for folder, folders, files in os.walk(old):
        links = [name for name in folders if Path(folder, name).is_symlink()]
        for source in (Path(folder, name) for name in files + links):
            relative = source.relative_to(old).as_posix()
            if relative in owned or _same_file(source, new / relative):
                continue
            if relative == CARD:
                (new / CARD).unlink(missing_ok=True)
            target = _free_name(new, relative)
            if target != relative:
                _log.warning("%s is replaced. Yours is kept as %s.", old / relative, target)
            link_or_copy(source, new / target)
            carried.append(target)
        if not folders and not files and ".git" in Path(folder).relative_to(old).parts:
            (new / Path(folder).relative_to(old)).mkdir(parents=True)  # git needs its empty ones
    return carried


def _same_file(first: Path, second: Path) -> bool:
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)


def _free_name(root: Path, relative: str) -> str:
    """`relative`, with ".orig" after whichever part of it is taken."""
    for path in lineage(relative):
        if os.path.lexists(root / path) and (path == relative or not (root / path).is_dir()):
            return _free_name(root, f"{path}.orig{relative.removeprefix(path)}")
    return relative


def link_or_copy(source: Path, target: Path) -> None:
    """Put a file in a second place, and leave the first as it is."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target, follow_symlinks=False)
    except FileExistsError:
        raise
    except (OSError, NotImplementedError):
        shutil.copy2(source, target, follow_symlinks=False)


def remove_file(root: Path, relative: str) -> None:
    """Remove a file, and the folders that this leaves empty."""
    if (root / relative).parent.resolve().is_relative_to(root):  # never through a link
        (root / relative).unlink(missing_ok=True)
        with suppress(OSError):
            for folder in list(lineage(relative))[1:]:
                (root / folder).rmdir()
