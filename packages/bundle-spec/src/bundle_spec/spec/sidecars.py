"""The layout of a sidecar's file: reading its header, checking it and writing it."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bundle_spec.errors import FileError
from bundle_spec.spec.manifest import Sidecar, format_of
from mlprogram.internal import unpack_bits
from mlprogram.types import Array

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


def weights_file(model: str) -> str:
    """That of the package or compiled model at this path. Compiling keeps its bytes."""
    folder = "/Data/com.apple.CoreML" if format_of(model) == "mlpackage" else ""
    return f"{model}{folder}/weights/weight.bin"


def runs_inside(sidecar: Sidecar, weights: Array) -> list[Array]:
    """Views [rows, bytes of a row] of a weights file's bytes, for a sidecar that lies in it.

    Raises ValueError if the declaration does not fit the file.
    """
    inside, (count, width) = sidecar["inside"], sidecar["shape"]
    bits, step = _bits_inside(sidecar), inside["rows"]
    if ("palette" in inside and len(inside["palette"]) != 2**bits) or width * bits % 8:
        raise ValueError("expected a palette of 2^n values, and rows of whole bytes")
    if not 0 < count <= step * len(inside["offsets"]):
        raise ValueError(f"expected offsets for {count:,} rows")
    size, runs = width * bits // 8, []
    for first, offset in zip(range(0, count, step), inside["offsets"], strict=False):
        rows = min(step, count - first)
        if offset + rows * size > len(weights):
            raise ValueError(f"row {first + rows - 1:,} is past the end of the file")
        runs.append(weights[offset : offset + rows * size].reshape(rows, size))
    return runs


def rows_inside(sidecar: Sidecar, runs: list[Array], rows: Array) -> Array:
    """The values of `rows` [count], before any scales."""
    numbers, places = np.divmod(rows, sidecar["inside"]["rows"])
    stored = np.empty((len(rows), runs[0].shape[1]), np.uint8)
    for number in set(numbers.tolist()):
        stored[numbers == number] = runs[number][places[numbers == number]]
    dtype = declared_layout(sidecar).dtype
    if "palette" not in sidecar["inside"]:
        return stored.view(dtype)
    bits = _bits_inside(sidecar)
    indices = unpack_bits(stored.ravel(), bits, stored.size * 8 // bits).reshape(len(rows), -1)
    return np.array(sidecar["inside"]["palette"], dtype)[indices]


def _bits_inside(sidecar: Sidecar) -> int:
    if palette := sidecar["inside"].get("palette"):
        return len(palette).bit_length() - 1
    return 8 * declared_layout(sidecar).dtype.itemsize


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
