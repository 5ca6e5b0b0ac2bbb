"""Activation functions."""

import math

import numpy as np

from mlprogram.arrays import Array
from mlprogram.ops.registry import op

_erf = np.vectorize(math.erf, otypes=[np.float32])


@op
def gelu(x: Array, mode: str = "EXACT") -> Array:
    if mode == "TANH_APPROXIMATION":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)))
    if mode == "SIGMOID_APPROXIMATION":
        return x * sigmoid(1.702 * x)
    return 0.5 * x * (1 + _erf(x / math.sqrt(2)))


@op
def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


@op
def silu(x: Array) -> Array:
    return x * sigmoid(x)


@op
def softmax(x: Array, axis: int = -1) -> Array:
    weights = np.exp(x - x.max(axis, keepdims=True))
    weights /= weights.sum(axis, keepdims=True)
    return weights
