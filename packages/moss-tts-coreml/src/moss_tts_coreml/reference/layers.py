"""The layers that both models have."""

from typing import Any

import torch
from torch.nn import functional

from moss_tts_coreml.checkpoint import Weights

Tensor = Any

_QUERIES_AT_ONCE = 512  # a minute of audio is 24,000 tokens, too many to square


class Layers:
    def __init__(self, weights: Weights) -> None:
        self.weights = {name: torch.from_numpy(array) for name, array in weights.items()}

    def linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(
            x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        )

    def norm(self, name: str, x: Tensor, eps: float) -> Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return functional.layer_norm(x, weight.shape, weight, bias, eps)


def attention(qkv: Tensor, heads: int, base: float, window: int) -> Tensor:
    """[T, 3 * width] -> [T, width]. Query i sees key j if 0 <= i - j < window."""
    q, k, v = qkv.unflatten(1, (3, heads, -1)).permute(1, 2, 0, 3)  # [heads, T, size]
    q, k, positions = _rotate(q, base), _rotate(k, base), torch.arange(len(qkv))
    blocks = []
    for start in range(0, len(qkv), _QUERIES_AT_ONCE):
        queries = slice(start, start + _QUERIES_AT_ONCE)
        keys = slice(max(start - window, 0), queries.stop)
        distance = positions[queries, None] - positions[keys]
        sees = (distance >= 0) & (distance < window)
        blocks.append(
            functional.scaled_dot_product_attention(q[:, queries], k[:, keys], v[:, keys], sees)
        )
    return torch.cat(blocks, 1).transpose(0, 1).flatten(1)


def _rotate(x: Tensor, base: float) -> Tensor:
    """Each pair of neighbours turns as one complex number."""
    _, length, size = x.shape
    angles = torch.arange(length)[:, None] * base ** (-torch.arange(0, size, 2) / size)
    pairs = torch.complex(x[..., 0::2], x[..., 1::2])
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)
