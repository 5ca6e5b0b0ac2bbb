"""`weight.bin`: a 64-byte header, then records that each point at one tensor's bytes."""

import mmap
import struct
from pathlib import Path

import numpy as np

from mlprogram.arrays import Array
from mlprogram.errors import PackageError

_HEADER = struct.Struct("<II")  # record count, version
_RECORD = struct.Struct("<IIQQ")  # sentinel, dtype, byte size, data offset
_SLOT = 64
_VERSION = 2
_SENTINEL = 0xDEADBEEF
_CURE = "Download or build the package again."


class WeightFile:
    """A weight file, mapped read-only: only the tensors in use take memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                status = path.stat()
                if status.st_size < _SLOT:
                    raise PackageError(f"{path}: cut off after {status.st_size} bytes. {_CURE}")
                self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise PackageError(f"{path}: {error.strerror}. {_CURE}") from error
        self.identity = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)
        _, version = _HEADER.unpack_from(self._map)
        if version != _VERSION:
            raise PackageError(
                f"{path}: expected a weight file of version {_VERSION}, found {version}. {_CURE}"
            )

    def blob(self, offset: int, size: int) -> Array:
        """The `size` bytes that the record at `offset` points at, as a view of the file."""
        length = len(self._map)
        if offset + _SLOT > length:
            raise PackageError(
                f"{self.path}: expected a record at byte {offset}, "
                f"but the file ends at {length}. {_CURE}"
            )
        sentinel, _, stored_size, start = _RECORD.unpack_from(self._map, offset)
        if sentinel != _SENTINEL:
            raise PackageError(f"{self.path}: no record starts at byte {offset}. {_CURE}")
        if stored_size != size:
            raise PackageError(
                f"{self.path}: expected {size} bytes in the record at byte {offset}, "
                f"found {stored_size}. {_CURE}"
            )
        if start + size > length:
            raise PackageError(
                f"{self.path}: a tensor ends at byte {start + size}, "
                f"but the file ends at {length}. {_CURE}"
            )
        return np.frombuffer(self._map, np.uint8, size, start)
