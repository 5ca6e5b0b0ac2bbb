"""Pooling over one to three spatial axes."""

import math

import numpy as np

from mlprogram.ops.registry import Ints, op
from mlprogram.ops.windows import Padding, padded, padding, windows
from mlprogram.types import Array


@op
def avg_pool(
    x: Array,
    kernel_sizes: Ints,
    pad_type: str,
    strides: Ints | None = None,
    pad: Ints | None = None,
    ceil_mode: bool = False,
    exclude_padding_from_average: bool = False,
) -> Array:
    pool = _Pool(x, kernel_sizes, pad_type, strides, pad, ceil_mode)
    if not exclude_padding_from_average:  # unlike torch, Core ML counts an overhang as padding
        return pool.reduce(np.add, x, 0) / math.prod(kernel_sizes)
    ones = np.ones((1, 1, *x.shape[2:]), np.float32)
    return pool.reduce(np.add, x, 0) / pool.reduce(np.add, ones, 0)


@op
def l2_pool(
    x: Array,
    kernel_sizes: Ints,
    pad_type: str,
    strides: Ints | None = None,
    pad: Ints | None = None,
    ceil_mode: bool = False,
) -> Array:
    pool = _Pool(x, kernel_sizes, pad_type, strides, pad, ceil_mode)
    return np.sqrt(pool.reduce(np.add, np.square(x), 0))


@op
def max_pool(
    x: Array,
    kernel_sizes: Ints,
    pad_type: str,
    strides: Ints | None = None,
    pad: Ints | None = None,
    ceil_mode: bool = False,
) -> Array:
    pool = _Pool(x, kernel_sizes, pad_type, strides, pad, ceil_mode)
    return pool.reduce(np.maximum, x, -np.inf, padding_value=-np.inf)


class _Pool:
    """Where the windows lie. With `ceil_mode` the last may hang over the padding's end."""

    def __init__(
        self,
        x: Array,
        kernel: Ints,
        pad_type: str,
        strides: Ints | None,
        pad: Ints | None,
        ceil_mode: bool,
    ) -> None:
        self._kernel = kernel
        self._strides = strides or (1,) * len(kernel)
        self._padding = padding(pad_type, pad, x.shape[2:], kernel, self._strides)
        self._overhang: Padding = []
        axes = zip(x.shape[2:], kernel, self._strides, self._padding, strict=True)
        for size, span, stride, (before, after) in axes if ceil_mode else ():
            slack = before + size + after - span
            extra = -slack % stride
            starts_in_padding = before + after > 0 and slack + extra >= before + size
            self._overhang.append((0, 0 if starts_in_padding else extra))

    def reduce(
        self, combine: np.ufunc, x: Array, identity: float, padding_value: float = 0
    ) -> Array:
        x = padded(padded(x, self._padding, padding_value), self._overhang, identity)
        view = windows(x, self._kernel, self._strides, (1,) * len(self._kernel))
        y = np.full((*x.shape[:2], *view.shape[x.ndim :]), identity, np.float32)
        for tap in np.ndindex(self._kernel):
            combine(y, view[:, :, *tap], out=y)
        return y
