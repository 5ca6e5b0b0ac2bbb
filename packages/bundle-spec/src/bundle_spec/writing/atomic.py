"""Atomic replacement of a folder, under a lock that admits one writer at a time."""

import ctypes
import logging
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bundle_spec.errors import BundleError
from bundle_spec.spec.manifest import lineage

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
        if root.is_dir():  # the new folder is as private as the old, even while it is written
            with suppress(OSError):
                os.chown(new, -1, root.stat().st_gid)
            with suppress(OSError):
                new.chmod(stat.S_IMODE(root.stat().st_mode) | stat.S_IRWXU)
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


def walk(root: Path) -> tuple[list[str], list[str]]:
    """Every file and link under `root`, and every empty folder. One that cannot be read raises."""
    files, empty = [], []
    folders = [root] if root.is_dir() else []
    for folder in folders:
        if not (entries := sorted(folder.iterdir())):
            empty.append(folder.relative_to(root).as_posix())
        for entry in entries:
            if entry.is_dir() and not entry.is_symlink():
                folders.append(entry)
            else:
                files.append(entry.relative_to(root).as_posix())
    return files, empty


def copy_modes(old: Path, new: Path) -> None:
    """Give each file and folder in `new` the permissions of the one that it is to replace."""
    files, empty = walk(new)
    for relative in {each for path in files + empty for each in lineage(path)}:
        with suppress(OSError):  # it is new, or the file system has no permissions
            before, now = (old / relative).lstat().st_mode, (new / relative).lstat().st_mode
            if before != now and stat.S_IFMT(before) == stat.S_IFMT(now):
                # A read-only folder cannot be replaced.
                writable = stat.S_IRWXU if stat.S_ISDIR(now) else 0
                (new / relative).chmod(stat.S_IMODE(before) | writable)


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
