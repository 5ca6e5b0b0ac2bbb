"""Ops that make, join, split or rearrange tensors."""

import math
from typing import Literal

import numpy as np

from mlprogram.ops.registry import Arrays, Ints, op
from mlprogram.ops.windows import padded
from mlprogram.types import Array


@op
def band_part(x: Array, lower: int = -1, upper: int = -1) -> Array:
    """Keeps some diagonals below and above the main one. A negative count keeps them all."""
    if lower >= 0:
        x = np.triu(x, -lower)
    return np.tril(x, upper) if upper >= 0 else x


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
def fill(shape: Ints, value: Array | None = None) -> Array:
    return np.full(shape, 0 if value is None else value)


@op
def fill_like(ref_tensor: Array, value: Array | None = None) -> Array:
    return fill(ref_tensor.shape, value)


@op
def flatten2d(x: Array, axis: int = 1) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op
def identity(x: Array) -> Array:
    return x


@op
def pad(x: Array, pad: Ints, mode: str = "constant", constant_val: float = 0.0) -> Array:
    """`pad` has a before and an after for each of the last axes."""
    amounts = list(zip(pad[::2], pad[1::2], strict=True))
    if min(pad, default=0) < 0:
        raise ValueError(f"the padding {list(pad)} is negative")
    if mode == "constant":
        return padded(x, amounts, constant_val)
    amounts = [(0, 0)] * (x.ndim - len(amounts)) + amounts
    modes: dict[str, Literal["reflect", "edge"]] = {"reflect": "reflect", "replicate": "edge"}
    return np.pad(x, amounts, modes[mode])


@op
def range_1d(start: Array, end: Array, step: Array) -> Array:
    return np.arange(start.item(), end.item(), step.item())


@op
def reshape(x: Array, shape: Ints) -> Array:
    """A 0 keeps the input's length on that axis, counted from the right."""
    if 0 in shape:
        old = ((1,) * len(shape) + x.shape)[-len(shape) :]
        shape = tuple(size or kept for size, kept in zip(shape, old, strict=True))
    return x.reshape(shape)


@op
def reshape_like(
    x: Array, ref_tensors: Arrays, begins: Arrays, ends: Arrays, end_masks: Arrays
) -> Array:
    sizes: list[int] = []
    for reference, begin, end, is_open in zip(ref_tensors, begins, ends, end_masks, strict=True):
        sizes += reference.shape[int(begin) : None if is_open else int(end)]
    return x.reshape(sizes)


@op
def reverse(x: Array, axes: Ints | None = None) -> Array:
    return np.flip(x, axes)


@op
def reverse_sequence(x: Array, lengths: Ints, seq_axis: int = 0, batch_axis: int = 0) -> Array:
    y = x.copy()
    sequences = np.moveaxis(y, (batch_axis, seq_axis), (0, 1))
    for sequence, length in zip(sequences, lengths, strict=True):
        sequence[:length] = sequence[:length][::-1]
    return y


@op
def shape(x: Array) -> Array:
    return np.array(x.shape)


@op
def sliding_windows(x: Array, axis: int, size: int, stride: int = 1) -> Array:
    starts = np.arange(0, x.shape[axis] - size + 1, stride)
    return x.take(starts[:, None] + np.arange(size), axis)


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
