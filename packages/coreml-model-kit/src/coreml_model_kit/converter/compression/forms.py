"""The forms in which a package stores a weight."""

import math
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from coreml_model_kit.errors import CheckpointError
from mlprogram.types import Array, Shape


@dataclass(frozen=True, eq=False)
class Palettized:
    """A uint8 index for each element, into an fp16 `palette`.

    That is [2**bits] for the whole tensor, or [groups, 2**bits] for equal groups of rows.
    """

    indices: Array
    palette: Array

    @property
    def shape(self) -> Shape:
        return self.indices.shape

    @property
    def bits(self) -> int:
        return self.palette.shape[-1].bit_length() - 1

    def reshape(self, *shape: int) -> "Palettized":
        return Palettized(self.indices.reshape(shape), self.palette)


@dataclass(frozen=True, eq=False)
class Quantized:
    """Signed `values` [rows, ...] of `bits` each, times one fp16 scale for each row [rows]."""

    values: Array
    scales: Array
    bits: int

    @property
    def shape(self) -> Shape:
        return self.values.shape

    def reshape(self, *shape: int) -> "Quantized":
        return Quantized(self.values.reshape(shape), self.scales, self.bits)


@dataclass(frozen=True, eq=False)
class Factored:
    """A matrix whose product takes a few small ops around that of its `core`. All are fp16.

    `basis` [size, size] first multiplies each block of `size` inputs, as a linear layer would.
    `scales` [rows] multiply the outputs: Core ML's own op for that aborts the load on macOS 26.
    `mean` [1, columns] is a row that was taken out of every row, and whose product is added back.
    """

    core: Palettized | Quantized
    basis: Array | None = None
    scales: Array | None = None
    mean: Array | None = None

    @property
    def shape(self) -> Shape:
        return self.core.shape

    def reshape(self, *shape: int) -> "Factored":
        return replace(self, core=self.core.reshape(*shape))


Weight = Array | Palettized | Quantized
"""What can be one constant in a graph."""

Matrix = Weight | Factored
"""What `layers.linear` and `layers.project` can multiply by."""


def to_dense(matrix: Matrix) -> Array:
    """The float32 [rows, columns] that a stored matrix stands for."""
    rows = matrix.shape[0]
    if isinstance(matrix, Quantized):
        return matrix.values.reshape(rows, -1) * matrix.scales.astype(np.float32)[:, None]
    if isinstance(matrix, Palettized):
        palettes = np.atleast_2d(matrix.palette).astype(np.float32)
        groups = zip(palettes, matrix.indices.reshape(len(palettes), -1), strict=True)
        return np.concatenate([palette[indices] for palette, indices in groups]).reshape(rows, -1)
    if not isinstance(matrix, Factored):
        return matrix.reshape(rows, -1).astype(np.float32)
    dense = to_dense(matrix.core)
    if matrix.basis is not None:
        dense = (dense.reshape(-1, len(matrix.basis)) @ to_dense(matrix.basis)).reshape(rows, -1)
    if matrix.scales is not None:
        dense *= matrix.scales[:, None]
    return dense if matrix.mean is None else dense + matrix.mean


def cut(matrix: Matrix, rows: slice | Array = slice(None), columns: slice = slice(None)) -> Matrix:
    """A part of a matrix. It must not end inside a block of a basis, or a group of rows."""
    if isinstance(matrix, Quantized):
        return Quantized(matrix.values[rows, columns], matrix.scales[rows], matrix.bits)
    if isinstance(matrix, Palettized):
        palette = matrix.palette
        if palette.ndim > 1:
            group = matrix.shape[0] // len(palette)
            palette = palette.repeat(group, 0)[rows][::group]
        return Palettized(matrix.indices[rows, columns], palette)
    if not isinstance(matrix, Factored):
        return matrix[rows, columns]
    return Factored(
        cast(Palettized | Quantized, cut(matrix.core, rows, columns)),
        matrix.basis,
        None if matrix.scales is None else matrix.scales[rows],
        None if matrix.mean is None else matrix.mean[:, columns],
    )


def form_name(matrix: Matrix) -> str:
    """Such as `int8`, `pal4` or `fp16`."""
    core = matrix.core if isinstance(matrix, Factored) else matrix
    if isinstance(core, Palettized | Quantized):
        return f"{'pal' if isinstance(core, Palettized) else 'int'}{core.bits}"
    return "fp16"


def stored_bytes(matrix: Matrix) -> int:
    """With its palettes and scales. A basis is not counted, since many matrices share one."""
    if isinstance(matrix, Factored):
        extras = (each.nbytes for each in (matrix.scales, matrix.mean) if each is not None)
        return stored_bytes(matrix.core) + sum(extras)
    if isinstance(matrix, Palettized | Quantized):
        extra = matrix.palette if isinstance(matrix, Palettized) else matrix.scales
        return math.ceil(math.prod(matrix.shape) * matrix.bits / 8) + extra.nbytes
    return matrix.nbytes


def to_fp16(array: Array, name: str) -> Array:
    """A dense fp16 copy. Do this in NumPy: a constant that a graph casts is stored as fp32."""
    with np.errstate(over="ignore"):
        half = np.ascontiguousarray(array.astype(np.float16))
    if not np.isfinite(half).all():
        raise CheckpointError(f"{name}: it reaches {np.abs(array).max():.3g}, and fp16 only 65504.")
    return half
