"""Normalisation layers."""

import numpy as np

from mlprogram.dtypes import along
from mlprogram.ops.reduction import mean
from mlprogram.ops.registry import Ints, op
from mlprogram.ops.windows import padded
from mlprogram.types import Array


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
    y = x - mean(x, axes)
    y /= np.sqrt(mean(np.square(y), axes) + epsilon)
    if gamma is not None:
        y *= gamma.reshape(shape)
    if beta is not None:
        y += beta.reshape(shape)
    return y


@op
def batch_norm(
    x: Array,
    mean: Array,
    variance: Array,
    gamma: Array | None = None,
    beta: Array | None = None,
    epsilon: float = 1e-5,
) -> Array:
    y = (x - along(1, mean, x)) / along(1, np.sqrt(variance + epsilon), x)
    return _scale_channels(y, gamma, beta)


@op
def instance_norm(
    x: Array, gamma: Array | None = None, beta: Array | None = None, epsilon: float = 1e-5
) -> Array:
    return _scale_channels(layer_norm(x, tuple(range(2, x.ndim)), epsilon=epsilon), gamma, beta)


@op
def l2_norm(x: Array, epsilon: float = 1e-6) -> Array:
    """Over the last three axes."""
    return x / np.sqrt(np.square(x).sum((-3, -2, -1), keepdims=True) + epsilon)


@op
def local_response_norm(
    x: Array, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Array:
    squares = padded(np.square(x).swapaxes(1, -1), [(size // 2, (size - 1) // 2)])
    means = np.lib.stride_tricks.sliding_window_view(squares, size, -1).mean(-1)
    return x / (k + alpha * means.swapaxes(1, -1)) ** beta


def _scale_channels(y: Array, gamma: Array | None, beta: Array | None) -> Array:
    if gamma is not None:
        y *= along(1, gamma, y)
    if beta is not None:
        y += along(1, beta, y)
    return y
