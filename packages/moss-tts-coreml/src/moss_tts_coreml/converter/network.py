"""The layers that all four graphs share, and the one place that sets their precision.

Norms, rotary phases and the residual stream are always fp32. In a mixed graph, matrices are stored
in fp16, and everything from one matrix product to the next stays in fp16.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from coreml_model_kit.converter import KVCache, Recipe, Tensor, layers, op, to_fp16
from mlprogram.types import Array
from moss_tts_coreml.checkpoint import Weights


@dataclass(frozen=True)
class Attention:
    """What the layers of a stack share in one call. cos, sin: [T, size]; mask: [T, keys]."""

    heads: int
    cos: Tensor
    sin: Tensor
    mask: Tensor
    cache: KVCache


def rotary(positions: Tensor, size: int, base: float) -> tuple[Tensor, Tensor]:
    """positions: int32 [T] -> cos and sin, [T, size].

    In fp32: the codec's positions pass 2048, where fp16 stops counting, after five seconds.
    """
    frequencies = np.tile(layers.rope_frequencies(size, base), 2)
    angles = positions.astype("fp32").reshape(-1, 1) * frequencies
    return op("cos", x=angles), op("sin", x=angles)


@dataclass(frozen=True)
class Network:
    weights: Weights
    dtype: Literal["fp16", "fp32"]
    recipe: Recipe | None = None  # for the matrices of `linear`, in an fp16 network

    def stored(self, array: Array, name: str) -> Array:
        return to_fp16(array, name) if self.dtype == "fp16" else np.ascontiguousarray(array)

    def linear(self, name: str, x: Tensor, rows: Array | slice = slice(None)) -> Tensor:
        """`rows` reorders the outputs."""
        weight, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        x, weight = x.astype(self.dtype), weight[rows]
        matrix = self.recipe.store(name, weight) if self.recipe else self.stored(weight, name)
        return layers.linear(x, matrix, None if bias is None else bias[rows])

    def norm(self, name: str, x: Tensor, eps: float) -> Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return layers.layer_norm(x, weight, bias, eps)

    def attend(self, name: str, x: Tensor, layer: int, shared: Attention) -> Tensor:
        """[1, T, width] -> the same, before the output projection. `name` projects q, k and v."""
        width, heads = x.shape[-1], shared.heads
        qkv = self.linear(name, x, _rotary_order(width, heads))
        qkv = layers.split_heads(qkv, 3 * heads)  # [1, 3 * heads, T, size]
        qk, v = op("split", x=qkv, split_sizes=[2 * heads, heads], axis=1)
        q, k = layers.rope(qk.astype("fp32"), shared.cos, shared.sin).astype(self.dtype).split(2, 1)
        k, v = shared.cache.update(layer, k, v)  # [1, heads, keys, size]
        y = layers.attention(q, k, v, shared.mask, scale=(width // heads) ** -0.5)
        return layers.merge_heads(y)


def _rotary_order(width: int, heads: int) -> Array:
    """Rows of a q, k, v projection, with each head of q and k as its even rows, then its odd ones.

    Upstream rotates neighbours. Rotating halves needs no strided slice, and gives the same scores
    once q and k are both in this order.
    """
    rotated = np.arange(2 * width).reshape(2 * heads, -1, 2).transpose(0, 2, 1).ravel()
    return np.concatenate([rotated, np.arange(2 * width, 3 * width)])
