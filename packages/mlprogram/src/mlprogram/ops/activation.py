"""Activation functions."""

import math

import numpy as np

from mlprogram.dtypes import along
from mlprogram.ops.registry import op
from mlprogram.types import Array

# A minimax fit of artanh(erf(x)) / x in powers of x squared, highest first, for x up to 4.
_ERF_COEFFICIENTS = (
    1.41852898e-07,
    -5.66848772e-06,
    8.76374037e-05,
    -6.19784868e-04,
    -1.91830552e-04,
    1.02769056e-01,
    1.12837927e00,
)


@op
def clamped_relu(x: Array, alpha: float, beta: float) -> Array:
    return np.minimum(leaky_relu(x, alpha), beta)


@op
def elu(x: Array, alpha: float) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(x))


@op
def erf(x: Array) -> Array:
    """NumPy has no erf. This one is within 3e-7 of the true value, relatively."""
    x = np.clip(x, -5, 5)
    square = x * x
    y = square * _ERF_COEFFICIENTS[0]
    for coefficient in _ERF_COEFFICIENTS[1:-1]:
        y += coefficient
        y *= square
    y += _ERF_COEFFICIENTS[-1]
    y *= x
    return np.tanh(y)


@op
def gelu(x: Array, mode: str = "EXACT") -> Array:
    match mode:
        case "EXACT":
            y = erf(x * math.sqrt(0.5))
        case "TANH_APPROXIMATION":
            y = np.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))
        case "SIGMOID_APPROXIMATION":
            return x * sigmoid(1.702 * x)
        case _:
            raise ValueError(f"unknown mode {mode!r}")
    y += 1
    y *= 0.5
    y *= x
    return y


@op
def leaky_relu(x: Array, alpha: float = 0.01) -> Array:
    return np.where(x >= 0, x, alpha * x)


@op
def linear_activation(x: Array, alpha: float, beta: float = 0.0) -> Array:
    return alpha * x + beta


@op
def prelu(x: Array, alpha: Array) -> Array:
    return np.where(x >= 0, x, along(1, alpha, x) * x)


@op
def relu(x: Array) -> Array:
    return np.maximum(x, 0)


@op
def relu6(x: Array) -> Array:
    return np.clip(x, 0, 6)


@op
def scaled_tanh(x: Array, alpha: float = 1.0, beta: float = 1.0) -> Array:
    return alpha * np.tanh(beta * x)


@op
def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


@op
def sigmoid_hard(x: Array, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return np.clip(alpha * x + beta, 0, 1)


@op
def silu(x: Array) -> Array:
    return x / (1 + np.exp(-x))


@op
def softmax(x: Array, axis: int = -1) -> Array:
    weights = x - x.max(axis, keepdims=True)
    np.exp(weights, out=weights)
    weights /= weights.sum(axis, keepdims=True)
    return weights


@op
def softplus(x: Array) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


@op
def softplus_parametric(x: Array, alpha: Array, beta: Array) -> Array:
    return along(1, alpha, x) * softplus(along(1, beta, x) * x)


@op
def softsign(x: Array) -> Array:
    return x / (1 + np.abs(x))


@op
def thresholded_relu(x: Array, alpha: float = 1.0) -> Array:
    return np.where(x >= alpha, x, 0)
