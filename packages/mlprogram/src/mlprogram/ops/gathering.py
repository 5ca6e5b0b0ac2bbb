"""Lookups by index tensors, and their inverses. An index out of range is always an error."""

from typing import Any

import numpy as np

from mlprogram.ops.registry import op
from mlprogram.types import Array

_Index = Any  # a tuple of arrays and slices
_SCATTER_MODES: dict[str, np.ufunc] = {
    "add": np.add,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "sub": np.subtract,
}


@op
def gather(
    x: Array, indices: Array, axis: int = 0, batch_dims: int = 0, validate_indices: bool = False
) -> Array:
    _validate(indices, validate_indices)
    if batch_dims == 0:
        return np.take(x, indices, axis)
    batches = zip(x, indices, strict=True)
    return np.stack([gather(a, b, axis % x.ndim - 1, batch_dims - 1) for a, b in batches])


@op
def gather_along_axis(
    x: Array, indices: Array, axis: int = 0, validate_indices: bool = False
) -> Array:
    _validate(indices, validate_indices)
    return x[_along_axis(indices, axis)]


@op
def gather_nd(
    x: Array, indices: Array, batch_dims: int = 0, validate_indices: bool = False
) -> Array:
    _validate(indices, validate_indices)
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return x[*batches, *np.moveaxis(indices, -1, 0)]


@op
def scatter(
    data: Array,
    indices: Array,
    updates: Array,
    axis: int = 0,
    mode: str = "add",
    validate_indices: bool = False,
) -> Array:
    _validate(indices, validate_indices)
    return _scatter(data, (*[slice(None)] * (axis % data.ndim), indices), updates, mode)


@op
def scatter_along_axis(
    data: Array,
    indices: Array,
    updates: Array,
    axis: int = 0,
    mode: str = "add",
    validate_indices: bool = False,
) -> Array:
    _validate(indices, validate_indices)
    return _scatter(data, _along_axis(indices, axis), updates, mode)


@op
def scatter_nd(
    data: Array, indices: Array, updates: Array, mode: str = "add", validate_indices: bool = False
) -> Array:
    _validate(indices, validate_indices)
    return _scatter(data, tuple(np.moveaxis(indices, -1, 0)), updates, mode)


@op
def non_zero(x: Array) -> Array:
    return np.argwhere(x)


@op
def one_hot(
    indices: Array,
    one_hot_vector_size: int,
    axis: int = -1,
    on_value: Array | None = None,
    off_value: Array | None = None,
) -> Array:
    hot = np.moveaxis(indices[..., None] == np.arange(one_hot_vector_size), -1, axis)
    return np.where(hot, 1 if on_value is None else on_value, 0 if off_value is None else off_value)


def _validate(indices: Array, wanted: bool) -> None:
    if wanted and (indices < 0).any():
        raise IndexError(f"index {indices.min()} is negative")


def _along_axis(indices: Array, axis: int) -> _Index:
    index: list[Array] = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return tuple(index)


def _scatter(data: Array, index: _Index, updates: Array, mode: str) -> Array:
    y = data.copy()
    if mode == "update":
        y[index] = updates
    else:
        _SCATTER_MODES[mode].at(y, index, updates)
    return y
