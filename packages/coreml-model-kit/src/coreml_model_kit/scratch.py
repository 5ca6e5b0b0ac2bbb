"""Temporary files that outlive no job, even a killed one.

Each is locked while it is in use, and the system frees the lock when its process ends. So the next
job can tell the abandoned ones, and removes them.
"""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "coreml-model-kit-scratch-"
_TIME_TO_LOCK_S = 1  # an empty one that is this new may not have been locked yet


@contextmanager
def scratch_folder() -> Iterator[Path]:
    sweep_scratch_folders()
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as folder, in_use(Path(folder)):
        yield Path(folder)


def sweep_scratch_folders() -> None:
    remove_abandoned(Path(tempfile.gettempdir()).glob(f"{_PREFIX}{'?' * 8}"))


@contextmanager
def in_use(path: Path) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with suppress(OSError):  # where nothing can be locked, nothing is removed either
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)


def remove_abandoned(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):  # it is in use, or gone, or somebody else's
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                status = os.fstat(descriptor)
                is_empty = not any(path.iterdir()) if path.is_dir() else not status.st_size
                is_new = is_empty and time.time() - status.st_mtime < _TIME_TO_LOCK_S
                if status.st_uid == os.getuid() and not is_new:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
            finally:
                os.close(descriptor)


@contextmanager
def as_temporary_folder(folder: Path) -> Iterator[None]:
    """Have libraries put their temporary files there, and so have them removed with it."""
    usual, tempfile.tempdir = tempfile.tempdir, str(folder)
    try:
        yield
    finally:
        tempfile.tempdir = usual
