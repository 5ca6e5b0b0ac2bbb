"""Opening the files of a package, which may be anything that a download leaves behind."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from mlprogram.errors import PackageError, damaged

LFS_POINTER = b"version https://git-lfs"


@contextmanager
def open_file(path: Path) -> Iterator[BinaryIO]:
    refuse_broken_link(path)
    try:
        if path.exists() and not path.is_file():  # opening a pipe would wait for ever
            raise damaged(path, "it is not a regular file")
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise PackageError(f"{path}: it is a Git LFS pointer. Run `git lfs pull`.")
            file.seek(0)
            yield file
    except OSError as error:
        raise damaged(path, error.strerror or str(error)) from error


def refuse_broken_link(path: Path) -> None:
    """Call before saying that a path is absent: a listing shows such a link as if it were there."""
    for each in (path, *path.parents):
        if os.path.exists(each):  # noqa: PTH110  (pathlib's raises if it may not look)
            return
        if os.path.islink(each):  # noqa: PTH114
            raise PackageError(
                f"{each}: it is a broken link, to {each.readlink()}. Restore its target, or "
                "download it again. Copy out of the Hub's cache with `cp -RL`, which follows links."
            )


def inside(folder: Path, relative: str, *, named_by: Path) -> Path:
    """A path that a file names. It may be a symlink, as every file in the Hub's cache is."""
    path = PurePosixPath(relative)
    if path.is_absolute() or ".." in path.parts or "\0" in relative:
        raise damaged(named_by, f"the path {relative!r} leaves the package")
    return folder / path
