"""`weight.bin`: a 64-byte header, then records that each point at one tensor's bytes."""

import mmap
import os
import struct
from pathlib import Path

import numpy as np

from mlprogram.arrays import Array
from mlprogram.errors import damaged
from mlprogram.reader.files import open_file

_HEADER = struct.Struct("<II")  # record count, version
_RECORD = struct.Struct("<IIQQ")  # sentinel, dtype, byte size, data offset
_SLOT = 64
_VERSION = 2
_SENTINEL = 0xDEADBEEF


class WeightFile:
    """A weight file, mapped read-only: only the tensors in use take memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with open_file(path) as file:
            status = os.fstat(file.fileno())
            if status.st_size < _SLOT:
                raise damaged(path, f"cut off after {status.st_size} bytes")
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.identity = (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
        _, version = _HEADER.unpack_from(self._map)
        if version != _VERSION:
            raise damaged(path, f"expected a weight file of version {_VERSION}, found {version}")

    def blob(self, offset: int, size: int) -> Array:
        """The `size` bytes that the record at `offset` points at, as a view of the file."""
        length = len(self._map)
        if offset + _SLOT > length:
            raise damaged(
                self.path, f"expected a record at byte {offset}, but the file ends at {length}"
            )
        sentinel, _, stored, start = _RECORD.unpack_from(self._map, offset)
        if sentinel != _SENTINEL:
            raise damaged(self.path, f"no record starts at byte {offset}")
        if stored != size:
            raise damaged(
                self.path, f"expected {size} bytes in the record at byte {offset}, found {stored}"
            )
        if start + size > length:
            raise damaged(
                self.path, f"a tensor ends at byte {start + size}, but the file ends at {length}"
            )
        return np.frombuffer(self._map, np.uint8, size, start)
