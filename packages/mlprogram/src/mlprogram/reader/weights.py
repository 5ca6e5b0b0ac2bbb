"""`weight.bin`: a 64-byte header, then records that each point at one tensor's bytes."""

import mmap
import os
import struct
import weakref
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from mlprogram.errors import PackageError, damaged
from mlprogram.reader.files import open_file
from mlprogram.types import Array

HEADER = struct.Struct("<II")  # record count, version
RECORD = struct.Struct("<IIQQ")  # sentinel, dtype, byte size, data offset
SLOT = 64
VERSION = 2
SENTINEL = 0xDEADBEEF
_CHUNK = 2**20

EMPTY_WEIGHT_FILE = HEADER.pack(0, VERSION).ljust(SLOT, b"\0")


class WeightFile:
    """A weight file, read a tensor at a time.

    It is mapped only for a caller that uses the bytes as they are. Mapped pages would stay in
    memory beside their widened copies.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with open_file(path) as file:
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        status = os.fstat(self._descriptor)
        self._length, self._written = status.st_size, status.st_mtime_ns
        self.identity = self._identity()
        _, version = HEADER.unpack_from(self.read(0, SLOT).data)
        if version != VERSION:
            raise damaged(path, f"expected a weight file of version {VERSION}, found {version}")

    def blob(self, offset: int, size: int) -> "Blob":
        """The `size` bytes that the record at `offset` points at."""
        if offset + SLOT > self._length:
            raise damaged(
                self.path,
                f"expected a record at byte {offset}, but the file ends at {self._length}",
            )
        sentinel, _, stored, start = RECORD.unpack_from(self.read(offset, SLOT).data)
        if sentinel != SENTINEL:
            raise damaged(self.path, f"no record starts at byte {offset}")
        if stored != size:
            raise damaged(
                self.path, f"expected {size} bytes in the record at byte {offset}, found {stored}"
            )
        if start + size > self._length:
            raise damaged(
                self.path, f"a tensor ends at byte {start + size}, past the end, {self._length}"
            )
        return Blob(self, start, size, self.read(start, min(size, SLOT)).tobytes())

    def read(self, start: int, size: int) -> Array:
        data, done = np.empty(size, np.uint8), 0
        while done < size:
            count = os.preadv(self._descriptor, [data[done : done + _CHUNK].data], start + done)
            if count == 0:
                raise damaged(self.path, f"cut off before byte {start + size}")
            done += count
        self.check_mapped()
        return data

    @cached_property
    def mapped(self) -> Array:
        """Its bytes in place. Reading past a cut would crash, so call `check_mapped` before use."""
        self.check_mapped()
        mapping = mmap.mmap(self._descriptor, self._length, access=mmap.ACCESS_READ)
        with suppress(AttributeError, OSError):  # not every system has huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(mapping, np.uint8)

    def check_mapped(self) -> None:
        """A file that was renamed, replaced or deleted still has the bytes that were opened."""
        status = os.fstat(self._descriptor)
        if (status.st_size, status.st_mtime_ns) != (self._length, self._written):
            raise PackageError(f"{self.path}: it changed while in use. Load the model again.")

    def is_unchanged(self) -> bool:
        return self._identity() == self.identity

    def _identity(self) -> tuple[int, ...]:
        status = os.fstat(self._descriptor)
        return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns


@dataclass(frozen=True, slots=True, eq=False)
class Blob:
    """One tensor's bytes. It equals itself, and the same bytes in another file.

    So two packages with the same weights, such as a prefill and a decode graph, share them in
    memory, and a load pays for a comparison only where there is a likely match.
    """

    file: WeightFile
    start: int
    size: int
    head: bytes

    def read(self) -> Array:
        return self.file.read(self.start, self.size)

    def mapped(self) -> Array:
        return self.file.mapped[self.start : self.start + self.size]

    def __hash__(self) -> int:
        return hash((self.size, self.head))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Blob) or (self.size, self.head) != (other.size, other.head):
            return False
        if self.file.identity == other.file.identity:
            return self.start == other.start
        if not (self.file.is_unchanged() and other.file.is_unchanged()):
            return False
        starts = range(0, self.size, _CHUNK)
        return all(np.array_equal(self._chunk(at), other._chunk(at)) for at in starts)

    def _chunk(self, at: int) -> Array:
        return self.file.read(self.start + at, min(_CHUNK, self.size - at))


class AbsentWeightFile:
    """Stands for a weight file that is not read. `length` is the least that it would have."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.length = 0

    def blob(self, offset: int, size: int) -> "AbsentBlob":
        self.length = max(self.length, offset + SLOT + size)
        return AbsentBlob(self.name, offset)


@dataclass(frozen=True, slots=True)
class AbsentBlob:
    file: str
    offset: int

    def read(self) -> Array:
        raise damaged(self.file, "the file is absent")
