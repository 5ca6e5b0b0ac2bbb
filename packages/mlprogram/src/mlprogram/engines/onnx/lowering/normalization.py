"""Normalisation layers."""

import numpy as np

from mlprogram.engines.onnx.graph import Value, constant, node
from mlprogram.engines.onnx.lowering.registry import lowering
from mlprogram.ops.registry import Ints


@lowering
def layer_norm(
    x: Value, axes: Ints | None, gamma: Value | None, beta: Value | None, epsilon: float
) -> Value:
    axes = tuple(range(x.rank)) if axes is None else tuple(axis % x.rank for axis in axes)
    shape = [size or 0 if axis in axes else 1 for axis, size in enumerate(x.sizes)]
    if 0 in shape:
        raise NotImplementedError
    if axes == (x.rank - 1,):
        gamma = gamma or constant(np.ones(shape[-1], np.float32))
        return node("LayerNormalization", x, gamma, beta, epsilon=epsilon)
    y = x - node("ReduceMean", x, axes)
    y = y / node("Sqrt", node("ReduceMean", y * y, axes) + epsilon)
    y = y if gamma is None else y * gamma.reshape(shape)
    return y if beta is None else y + beta.reshape(shape)
