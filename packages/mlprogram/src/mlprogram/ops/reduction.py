"""Reductions, running sums and sorting along axes."""

from collections.abc import Callable

import numpy as np

from mlprogram.ops.registry import Arrays, Ints, op, register
from mlprogram.types import Array

_Reduce = Callable[[Array, Ints | None], Array]
"""Reduces some axes, or all for None, and keeps them with length 1."""


def _sum(x: Array, axes: Ints | None) -> Array:
    return np.add.reduce(x, axes, keepdims=True)


def mean(x: Array, axes: Ints | None) -> Array:
    """Keeps the axes. On one token's activations, `x.mean` spends most of its time in Python."""
    total = _sum(x, axes)
    return total / (x.size // max(total.size, 1))


def _log_sum_exp(x: Array, axes: Ints | None) -> Array:
    peak = x.max(axes, keepdims=True)
    peak = np.where(np.isfinite(peak), peak, 0)
    return peak + np.log(_sum(np.exp(x - peak), axes))


_REDUCTIONS: dict[str, _Reduce] = {
    "reduce_l1_norm": lambda x, axes: _sum(np.abs(x), axes),
    "reduce_l2_norm": lambda x, axes: np.sqrt(_sum(np.square(x), axes)),
    "reduce_log_sum": lambda x, axes: np.log(_sum(x, axes)),
    "reduce_log_sum_exp": _log_sum_exp,
    "reduce_max": lambda x, axes: x.max(axes, keepdims=True),
    "reduce_mean": mean,
    "reduce_min": lambda x, axes: x.min(axes, keepdims=True),
    "reduce_prod": lambda x, axes: x.prod(axes, keepdims=True),
    "reduce_sum": _sum,
    "reduce_sum_square": lambda x, axes: _sum(np.square(x), axes),
}


def _reduction(function: _Reduce) -> Callable[..., Array]:
    def handler(x: Array, axes: Ints | None = None, keep_dims: bool = False) -> Array:
        y = function(x, axes)
        return y if keep_dims else y.squeeze(axes)

    return handler


for _name, _function in _REDUCTIONS.items():
    register(_name, _reduction(_function))


@op
def reduce_argmax(
    x: Array, axis: int = -1, keep_dims: bool = False, output_dtype: str = "int32"
) -> Array:
    return np.argmax(x, axis, keepdims=keep_dims)


@op
def reduce_argmin(
    x: Array, axis: int = -1, keep_dims: bool = False, output_dtype: str = "int32"
) -> Array:
    return np.argmin(x, axis, keepdims=keep_dims)


@op
def cumsum(x: Array, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Array:
    order = slice(None, None, -1 if reverse else 1)
    sums = np.cumsum(x.swapaxes(axis, -1)[..., order], -1)
    if exclusive:
        sums = np.roll(sums, 1, -1)
        sums[..., :1] = 0
    return sums[..., order].swapaxes(axis, -1)


@op
def argsort(x: Array, axis: int = -1, ascending: bool = False) -> Array:
    """Of equal values, the earlier comes first."""
    if not ascending:
        x = -x if x.dtype.kind == "f" else ~x  # negating would wrap unsigned integers
    return np.argsort(x, axis, kind="stable")


@op
def topk(
    x: Array,
    k: int = 1,
    axis: int = -1,
    ascending: bool = False,
    sort: bool = True,
    return_indices: bool = True,
    output_indices_dtype: str = "int32",
) -> Arrays:
    indices = argsort(x, axis, ascending).take(np.arange(k), axis)
    values = np.take_along_axis(x, indices, axis)
    return (values, indices) if return_indices else (values,)
