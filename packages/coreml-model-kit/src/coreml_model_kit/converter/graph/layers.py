"""Layers, from op patterns that are known to work on devices."""

import numpy as np

from coreml_model_kit.converter.compression.forms import Factored, Matrix, Weight
from coreml_model_kit.converter.graph.tensor import (
    NUMPY_DTYPES,
    DType,
    Tensor,
    concat,
    constant,
    op,
)
from mlprogram.types import Array

MASKED = -1e4
"""Added to a hidden score. Being finite, it leaves no NaN in a row that is wholly masked."""

_SMALLEST_NORMAL_FP16 = 2.0**-14


def linear(x: Tensor, weight: Matrix, bias: Array | None = None) -> Tensor:
    """x: [..., in], weight: [out, in] -> [..., out]."""
    if not isinstance(weight, Factored):
        stored = constant(weight)
        return op("linear", x=x, weight=stored, bias=None if bias is None else x.like(bias))
    y = linear(x if weight.basis is None else mix(x, weight.basis), weight.core)
    y = y if weight.scales is None else y * weight.scales
    y = y if weight.mean is None else y + linear(x, weight.mean)
    return y if bias is None else y + bias


def mix(x: Tensor, within: Array, across: Array | None = None) -> Tensor:
    """A change of basis by small matrices. x: [..., blocks * size], with at most one free axis.

    `within` [size, size] multiplies each block, and then `across` [blocks, blocks] mixes them.
    """
    *leading, width = (axis if isinstance(axis, int) else -1 for axis in x.shape)
    if width == len(within):
        return linear(x, within)
    y = linear(x.reshape(-1, width // len(within), len(within)), within)
    return (y if across is None else constant(across) @ y).reshape(*leading, width)


def project(x: Tensor, weight: Matrix) -> Tensor:
    """A 1x1 convolution. x: [1, in, 1, time], weight: [out, in, 1, 1] -> [1, out, 1, time]."""
    if not isinstance(weight, Factored):
        return op("conv", x=x, weight=constant(weight))
    assert weight.mean is None, "only a head has one"
    if weight.basis is not None:
        width, size = x.shape[1], len(weight.basis)
        x = (constant(weight.basis) @ x.reshape(1, width // size, size, -1)).reshape(
            1, width, 1, -1
        )
    y = project(x, weight.core)
    return y if weight.scales is None else y * weight.scales.reshape(1, -1, 1, 1)


def embedding(table: Weight, ids: Tensor) -> Tensor:
    """table: [rows, width], ids: [...] -> [..., width]."""
    return constant(table).take(ids)


def layer_norm(x: Tensor, weight: Array, bias: Array, eps: float) -> Tensor:
    """Over the last axis."""
    gamma, beta, epsilon = x.like(weight), x.like(bias), x.like(eps)
    return op("layer_norm", x=x, axes=[-1], gamma=gamma, beta=beta, epsilon=epsilon)


def rms_norm(x: Tensor, weight: Array | None, eps: float, axis: int = -1) -> Tensor:
    """Safe for any finite fp16 input. `weight` must broadcast against `x`.

    Squares overflow fp16 above 256, so x is first divided by its peak, and eps by the peak's
    square. Keeping the peak above sqrt(eps) keeps that quotient at or below 1.
    """
    root_eps = max(eps**0.5, _SMALLEST_NORMAL_FP16)
    peak = abs(x).max(axis).maximum(root_eps)
    x, floor = x / peak, x.like(root_eps) / peak
    # The sum is at least 1 / width, so rsqrt needs no epsilon; its default would be 0 in fp16.
    x = x * op("rsqrt", x=(x * x).mean(axis) + floor * floor, epsilon=x.like(2.0**-24))
    return x if weight is None else x * weight


def gelu(x: Tensor, *, tanh: bool) -> Tensor:
    return op("gelu", x=x, mode="TANH_APPROXIMATION" if tanh else "EXACT")


def silu(x: Tensor) -> Tensor:
    """By tanh: the Neural Engine's own op was measured 12% off near zero, and this form 0.1%."""
    half = x * 0.5
    return half * (op("tanh", x=half) + 1)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[batch, time, heads * size] -> [batch, heads, time, size]."""
    batch, time, width = x.shape
    if 1 in (time, heads):  # a transpose would move nothing
        return x.reshape(batch, heads, -1, width // heads)
    return x.reshape(batch, -1, heads, width // heads).transpose(0, 2, 1, 3)


def merge_heads(x: Tensor) -> Tensor:
    """[batch, heads, time, size] -> [batch, time, heads * size]."""
    batch, heads, time, size = x.shape
    x = x if 1 in (time, heads) else x.transpose(0, 2, 1, 3)
    return x.reshape(batch, -1, heads * size)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, *, scale: float) -> Tensor:
    """q: [1, heads, queries, size]; k, v: [1, heads or 1, keys, size]; mask: [queries, keys].

    Spelled out, since Core ML's fused op has crashed its CPU path and its Neural Engine compiler.
    The queries are scaled before the product, which keeps it further from overflow.
    """
    scores = op("matmul", x=q if scale == 1 else q * scale, y=k, transpose_y=True)
    return op("softmax", x=scores + mask, axis=-1) @ v


def grouped_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """q: [batch, heads, T, size], scaled; k, v: [batch, groups, keys, size] -> [batch, T, heads *
    size].

    Heads that share keys become rows of one product, so the cache is never repeated.
    """
    (batch, heads, tokens, size), (_, groups, keys, _) = q.shape, k.shape
    scores = op("matmul", x=q.reshape(batch, groups, -1, size), y=k, transpose_y=True)
    weights = op("softmax", x=scores.reshape(batch, heads, -1, keys) + mask, axis=-1)
    y = weights.reshape(batch, groups, -1, keys) @ v
    # One token's heads are in order already.
    return (
        y.reshape(batch, 1, -1) if tokens == 1 else merge_heads(y.reshape(batch, heads, -1, size))
    )


def causal_mask(queries: Tensor, keys: Tensor, dtype: DType = "fp16") -> Tensor:
    """From int32 positions [queries] and [keys], an additive mask [queries, keys]."""
    is_later = keys.reshape(1, -1) > queries.reshape(-1, 1)
    return is_later.astype(dtype) * MASKED


def arange(length: "Tensor | int") -> Tensor:
    """0, 1, ... as int32. A `length` known only at run time is an int32 tensor [1]."""
    if isinstance(length, int):
        return constant(np.arange(length, dtype=NUMPY_DTYPES["int32"]))
    return op("range_1d", start=0, end=length[0], step=1)


def rope_frequencies(size: int, theta: float) -> Array:
    """[size / 2]: how far each pair turns from one position to the next, in radians."""
    return theta ** -(np.arange(0, size, 2) / size)


def rope_tables(frequencies: Array, positions: int) -> tuple[Array, Array]:
    """cos and sin for `rope`, each [positions, size]."""
    angles = np.outer(np.arange(positions), np.tile(frequencies, 2))
    return np.cos(angles), np.sin(angles)


def rope(x: Tensor, cos: Tensor, sin: Tensor, axis: int = -1) -> Tensor:
    """Rotary positions, pairing i with i + size / 2 along `axis`.

    `cos` and `sin` broadcast against `x`, and each has two equal halves.
    """
    first, second = x.split(2, axis)
    return x * cos + concat([-second, first], axis) * sin
