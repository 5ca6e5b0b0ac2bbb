"""Detects files that change after a bundle is opened, so that a session never mixes two builds.

A runtime opens most files late, by path. So each is checked after it has been read: it must be the
file that was there at the start, or have the bytes that the manifest lists.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bundle_spec.errors import BundleChangedError
from bundle_spec.spec.files import hash_file, list_files
from bundle_spec.spec.manifest import Manifest, data_files, is_under, model_folder
from mlprogram.internal import compiled_cache

_MIN_CACHED_BYTES = 2**20  # a smaller file is hashed each time


class Stamp(NamedTuple):
    inode: int
    size: int
    modified_ns: int

    @classmethod
    def of(cls, file: Path | int) -> "Stamp | None":
        """Of a path or an open file. None if it is gone."""
        try:
            status = os.stat(file)  # noqa: PTH116  (it takes a descriptor too)
        except OSError:
            return None
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


class OneBuild:
    """With `check_hashes`, the models, sidecars and tokenizers must also be the listed ones. That
    catches a folder that was half overwritten before it was opened."""

    def __init__(self, root: Path, manifest: Manifest, *, check_hashes: bool) -> None:
        self._root, self._files = root, manifest["files"]
        self._stamps = {path: Stamp.of(root / path) for path in list_files(root, self._files)}
        # coremltools rewrites a package's index whenever it opens the package.
        models = {p for p in self._files if model_folder(p) and not p.endswith("/Manifest.json")}
        hashed = data_files(manifest) | models if check_hashes else set()
        self._unchecked = hashed & self._files.keys()

    def confirm(self, relative: str, *, was_read: bool = True) -> None:
        """Raise if a file or folder that was just read is not of the opened build.

        If the read failed, a wrong hash is not reported, since the reader's own error says more.
        """
        if (self._root / relative).is_dir():
            found = [f"{relative}/{path}" for path in list_files(self._root / relative)]
        else:
            found = [relative]
        for path in sorted({*found, *(p for p in self._stamps if is_under(p, {relative}))}):
            if path.startswith(".") and path not in self._stamps:
                continue  # a person's private file, and no part of any build
            stamp = Stamp.of(self._root / path)
            if stamp != self._stamps.get(path):
                if not self._is_as_listed(path):
                    raise self.changed(path)
                self._stamps[path] = stamp
            elif was_read and stamp and path in self._unchecked and not self._is_as_listed(path):
                raise BundleChangedError(
                    f"{self._root / path}: it is not the file that bundle.json lists. If the "
                    "folder is being copied, wait. Otherwise run `coreml-bundle validate`."
                )
            if was_read:
                self._unchecked.discard(path)

    def changed(self, relative: str) -> BundleChangedError:
        return BundleChangedError(
            f"{self._root / relative}: it changed after the bundle was opened. Open it again."
        )

    def _is_as_listed(self, relative: str) -> bool:
        path, entry = self._root / relative, self._files.get(relative)
        if entry is None or not path.is_file() or path.stat().st_size != entry["size"]:
            return False
        return _has_hash(path, entry["sha256"])


def _has_hash(path: Path, sha256: str) -> bool:
    """A large file is hashed once. An empty file in the cache then stands for that result."""
    status = path.stat()
    if status.st_size < _MIN_CACHED_BYTES:
        return hash_file(path) == sha256
    key = f"{sha256} {status.st_dev} {status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"
    mark = compiled_cache() / "hashed" / hashlib.sha256(key.encode()).hexdigest()[:32]
    if os.path.exists(mark):  # noqa: PTH110  (pathlib's raises if it may not look)
        return True
    if hash_file(path) != sha256:
        return False
    with suppress(OSError):  # the cache may be read-only
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
    return True
