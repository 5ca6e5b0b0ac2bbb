"""Opening the files of a package, which may be anything that a download leaves behind."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from mlprogram.errors import PackageError, damaged

LFS_POINTER = b"version https://git-lfs"
HEAD_BYTES = 256

_WEB_PAGE = re.compile(
    rb"(?:\xef\xbb\xbf)?\s*(?:<\?xml[^>]*>\s*)?<(?:!doctype html|!--|html|head|body|error>)", re.I
)


def is_web_page(head: bytes) -> bool:
    """Whether a file starts as the page does that a proxy or a server sends in a file's place."""
    return _WEB_PAGE.match(head) is not None


def is_absent(path: Path) -> bool:
    """Whether a file was never downloaded: nothing is in its place, or only a Git LFS pointer."""
    refuse_broken_link(path)
    try:
        if not path.is_file():
            return not path.exists()
        with path.open("rb") as file:
            return file.read(len(LFS_POINTER)) == LFS_POINTER
    except OSError:
        return False  # opening it says what is wrong


@contextmanager
def open_file(path: Path) -> Iterator[BinaryIO]:
    refuse_broken_link(path)
    try:
        if path.exists() and not path.is_file():  # opening a pipe would wait for ever
            raise damaged(path, "it is not a regular file")
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES)
            if head.startswith(LFS_POINTER):
                raise PackageError(f"{path}: it is a Git LFS pointer. Run `git lfs pull`.")
            if is_web_page(head):
                raise damaged(path, "it is a web page, which a download saved in the file's place")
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
