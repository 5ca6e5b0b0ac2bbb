"""Normalisation layers."""

import numpy as np

from mlprogram.arrays import Array
from mlprogram.ops.registry import Ints, op


@op
def layer_norm(
    x: Array,
    axes: Ints | None = None,
    gamma: Array | None = None,
    beta: Array | None = None,
    epsilon: float = 1e-5,
) -> Array:
    axes = tuple(range(x.ndim)) if axes is None else tuple(axis % x.ndim for axis in axes)
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    y = x - x.mean(axes, keepdims=True)
    y /= np.sqrt(np.square(y).mean(axes, keepdims=True) + epsilon)
    if gamma is not None:
        y *= gamma.reshape(shape)
    if beta is not None:
        y += beta.reshape(shape)
    return y
