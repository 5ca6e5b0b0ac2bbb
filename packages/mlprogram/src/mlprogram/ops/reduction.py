"""Reductions along axes."""

from collections.abc import Callable

import numpy as np

from mlprogram.arrays import Array
from mlprogram.ops.registry import Ints, op, register


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def handler(x: Array, axes: Ints | None = None, keep_dims: bool = False) -> Array:
        return function(x, axis=axes, keepdims=keep_dims)

    return handler


register("reduce_max", _reduction(np.max))
register("reduce_mean", _reduction(np.mean))
register("reduce_min", _reduction(np.min))
register("reduce_sum", _reduction(np.sum))


@op
def reduce_argmax(
    x: Array, axis: int = -1, keep_dims: bool = False, output_dtype: str = "int32"
) -> Array:
    return np.argmax(x, axis, keepdims=keep_dims)
