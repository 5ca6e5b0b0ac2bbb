"""The layout of a sidecar's file: reading its header, checking it and writing it."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bundle_spec.errors import FileError
from bundle_spec.spec.manifest import Sidecar

_CHUNK = 2**19  # values read at a time


class Layout(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int = 0
    column_major: bool = False

    @property
    def file_size(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        order = ", column-major" if self.column_major else ""
        endian = ", big-endian" if self.dtype.str.startswith(">") else ""
        return f"{self.dtype.name} {list(self.shape)}{order}{endian}"


def declared_layout(sidecar: Sidecar) -> Layout:
    return Layout(np.dtype(sidecar["dtype"]).newbyteorder("<"), tuple(sidecar["shape"]))


def npy_layout(path: Path) -> Layout:
    """What a `.npy` file's header says."""
    npy: Any = np.lib.format
    try:
        with path.open("rb") as file:
            is_version_1 = npy.read_magic(file) == (1, 0)
            read = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
            shape, column_major, dtype = read(file)
            return Layout(dtype, shape, file.tell(), column_major)
    except Exception as error:  # NumPy lets its parser's errors through
        raise FileError(f"{path}: not a .npy file ({error}).") from error


def first_not_finite(path: Path, layout: Layout) -> tuple[list[int], float] | None:
    """The index and value of the first NaN or infinity. The file is never held whole."""
    if layout.dtype.kind != "f":
        return None
    # Testing the exponent's bits is several times faster than `isfinite` on float16.
    bits = np.dtype(f"<u{layout.dtype.itemsize}")
    exponent = np.array(np.inf, layout.dtype).view(bits)
    with path.open("rb") as file:
        file.seek(layout.offset)
        for start in range(0, math.prod(layout.shape), _CHUNK):
            values = np.fromfile(file, bits, _CHUNK)
            if (faulty := np.flatnonzero(values & exponent == exponent)).size:
                index = np.unravel_index(start + faulty[0], layout.shape)
                return [int(each) for each in index], float(values.view(layout.dtype)[faulty[0]])
    return None


def write_array(path: Path, array: np.ndarray[Any, Any], *, npy: bool) -> None:
    """`numpy.save` and `tofile` do not notice when the disk fills at their last bytes."""
    array = np.asarray(array, order="C")
    with path.open("wb") as file:
        if npy:
            header = np.lib.format.header_data_from_array_1_0(array)
            np.lib.format.write_array_header_1_0(file, header)
        file.write(array.reshape(-1).view(np.uint8).data)
