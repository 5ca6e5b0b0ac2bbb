"""Ops that make, join, split or rearrange tensors."""

import numpy as np

from mlprogram.arrays import Array
from mlprogram.ops.registry import Arrays, Ints, op


@op
def concat(values: Arrays, axis: int, interleave: bool = False) -> Array:
    values = tuple(np.atleast_1d(value) for value in values)
    if not interleave:
        return np.concatenate(values, axis)
    axis %= values[0].ndim
    shape = list(values[0].shape)
    shape[axis] *= len(values)
    return np.stack(values, axis + 1).reshape(shape)


@op
def expand_dims(x: Array, axes: Ints) -> Array:
    return np.expand_dims(x, axes)


@op
def identity(x: Array) -> Array:
    return x


@op
def range_1d(start: Array, end: Array, step: Array) -> Array:
    return np.arange(start.item(), end.item(), step.item())


@op
def reshape(x: Array, shape: Ints) -> Array:
    """A 0 keeps the input's length on that axis, counted from the right."""
    return x.reshape([size or x.shape[axis - len(shape)] for axis, size in enumerate(shape)])


@op
def shape(x: Array) -> Array:
    return np.array(x.shape)


@op
def split(
    x: Array, axis: int, num_splits: int | None = None, split_sizes: Ints | None = None
) -> Arrays:
    sections = (num_splits or 1) if split_sizes is None else np.cumsum(split_sizes[:-1], dtype=int)
    return tuple(np.split(x, sections, axis))


@op
def squeeze(x: Array, axes: Ints | None = None) -> Array:
    return x.squeeze(None if axes is None else tuple(axis for axis in axes if x.shape[axis] == 1))


@op
def stack(values: Arrays, axis: int) -> Array:
    return np.stack(values, axis)


@op
def tile(x: Array, reps: Ints) -> Array:
    return np.tile(x, reps)


@op
def transpose(x: Array, perm: Ints) -> Array:
    return x.transpose(perm)
