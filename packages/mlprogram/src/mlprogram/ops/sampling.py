"""Random tensors. They have Core ML's distributions, not its numbers.

An op with a seed gives the same values at every call. One without follows `numpy.random.seed`.
"""

import numpy as np

from mlprogram.ops.activation import softmax
from mlprogram.ops.registry import Ints, op
from mlprogram.types import Array


@op
def random_bernoulli(shape: Ints, prob: float = 0.5, seed: int = -1) -> Array:
    return _generator(seed).random(shape) < prob


@op
def random_categorical(x: Array, mode: str = "logits", size: int = 1, seed: int = -1) -> Array:
    """x: [..., classes], to [..., size]."""
    bounds = np.cumsum(softmax(x) if mode == "logits" else x, -1, np.float64)
    generator = _generator(seed)
    rows = bounds.reshape(-1, x.shape[-1])
    draws = [np.searchsorted(row, row[-1] * generator.random(size), "right") for row in rows]
    return np.reshape(draws, (*x.shape[:-1], size))


@op
def random_normal(shape: Ints, mean: float = 0.0, stddev: float = 1.0, seed: int = -1) -> Array:
    return mean + stddev * _generator(seed).standard_normal(shape)


@op
def random_uniform(shape: Ints, low: float = 0.0, high: float = 1.0, seed: int = -1) -> Array:
    return low + (high - low) * _generator(seed).random(shape, np.float32)


def _generator(seed: int) -> "np.random.Generator":
    return np.random.default_rng(np.random.randint(2**32) if seed == -1 else seed % 2**32)
