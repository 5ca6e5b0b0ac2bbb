"""The sliding windows that convolutions and pooling share."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mlprogram.ops.registry import Ints
from mlprogram.types import Array

Padding = list[tuple[int, int]]
"""What is added before and after each spatial axis."""


def dilated(kernel: Ints, dilations: Ints) -> Ints:
    """How far a kernel reaches along each axis."""
    return tuple((size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True))


def padding(pad_type: str, pad: Ints | None, sizes: Ints, reach: Ints, strides: Ints) -> Padding:
    if pad_type == "custom" and pad is not None:
        return list(zip(pad[::2], pad[1::2], strict=True))
    if pad_type in ("valid", "custom"):
        return [(0, 0)] * len(sizes)
    if pad_type not in ("same", "same_lower"):
        raise ValueError(f"unknown pad_type {pad_type!r}")
    axes = zip(sizes, reach, strides, strict=True)
    totals = [max(0, -size % stride + span - stride) for size, span, stride in axes]
    halves = [(total // 2, total - total // 2) for total in totals]
    return halves if pad_type == "same" else [(more, less) for less, more in halves]


def padded(x: Array, amounts: Padding, value: float = 0) -> Array:
    """`x` with a constant around its last axes. Several times quicker than np.pad on small ones."""
    if not any(before or after for before, after in amounts):
        return x
    axes = list(zip(x.shape, [(0, 0)] * (x.ndim - len(amounts)) + amounts, strict=True))
    y = np.full([before + size + after for size, (before, after) in axes], value, x.dtype)
    y[tuple(slice(before, before + size) for size, (before, _) in axes)] = x
    return y


def windows(x: Array, kernel: Ints, strides: Ints, dilations: Ints) -> Array:
    """A view of x: [batch, channels, *spatial] as [batch, channels, *kernel, *output]."""
    spatial = tuple(range(2, x.ndim))
    view = sliding_window_view(x, dilated(kernel, dilations), spatial)
    view = view[tuple(slice(None, None, step) for step in (1, 1, *strides, *dilations))]
    return view.transpose(0, 1, *range(x.ndim, view.ndim), *spatial)
