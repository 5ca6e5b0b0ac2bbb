"""Runs the model on a few texts in fp32, and scales down what would come near fp16's limits.

Every scale is a power of two that a later norm or matrix takes out again, so the maths is the same.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from coreml_model_kit.checkpoint import Weights
from coreml_model_kit.llm_names import TOKENS
from llm_coreml.converter.config import Config
from mlprogram.types import Array

# The Neural Engine's products overflow at 32768. Three doublings below it on these texts leaves
# two on others.
_CEILING = 2.0**12
_COARSE_SCORES = 2.0**8  # from here on, fp16 counts in steps of a quarter

_log = logging.getLogger(__name__)


@dataclass
class Scales:
    """`of` has the factor of a module's output. `centres` [kv heads, 1, size] come off the keys."""

    stream: float = 1.0
    of: dict[str, float] = field(default_factory=dict)
    centres: dict[int, Array] = field(default_factory=dict)


def measure_scales(config: Config, weights: Weights, texts: Sequence[Sequence[int]]) -> Scales:
    """Each text starts at position 0, whose token has the greatest values by far."""
    return _Run(config, weights, texts).scales


class _Run:
    """The texts lie end to end, [tokens, ...], and each sees only itself."""

    def __init__(self, config: Config, weights: Weights, texts: Sequence[Sequence[int]]) -> None:
        self._config, self._weights, self.scales = config, weights, Scales()
        self._positions = positions = np.concatenate([np.arange(len(ids)) for ids in texts])
        self._rope = config.rope_tables(positions.max() + 1)
        self._age = np.arange(len(positions))[:, None] - np.arange(len(positions))
        rows = [weights.read(TOKENS, slice(id, id + 1)) for ids in texts for id in ids]
        h = np.concatenate(rows) * np.float32(config.embedding_scale)
        stream = _fit(h)
        for layer in config.layers:
            for block, norm, after in config.blocks(layer):
                x = self._norm(norm, h)
                y = self._attention(layer, block, x) if "attn" in block else self._mlp(block, x)
                if after:
                    self.scales.of[block] = _fit(y)
                    y = self._norm(after, y, is_scaled=True)
                stream = min(stream, _fit(y), _fit(h := h + y))
        self._norm("norm", h)
        self.scales.stream = stream

    def _attention(self, layer: int, name: str, x: Array) -> Array:
        config, kind = self._config, self._config.kinds[layer]

        def heads(part: str) -> Array:  # [kv heads, heads that share each, tokens, size]
            y = self._linear(f"{name}.{part}_proj", x, is_scaled=part == "v")
            y = y.reshape(len(x), config.kv_heads, -1, config.head_dim).transpose(1, 2, 0, 3)
            if part != "v" and config.family.has_qk_norm:
                y = self._norm(f"{name}.{part}_norm", y)
            if part != "v" and config.has_rope[layer]:
                cos, sin = (table[self._positions].astype("f") for table in self._rope[kind])
                first, second = np.split(y, 2, -1)
                y = y * cos + np.concatenate([-second, first], -1) * sin
            return y

        q, k, v = heads("q") * config.query_scale, heads("k"), heads("v")
        scores = q @ k.swapaxes(-1, -2)
        if np.abs(scores).max() > _COARSE_SCORES:  # as the large biases of Qwen2.5's keys cause
            centre = k.mean(2, keepdims=True)  # taken from every key, it moves a row's scores alike
            self.scales.centres[layer], scores = centre[:, 0], q @ (k - centre).swapaxes(-1, -2)
        _watch(f"the scores of {name}", scores)
        reach = (self._positions + 1).clip(max=config.windows[kind.mask] or len(x))
        scores = np.where((self._age >= 0) & (self._age < reach[:, None]), scores, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        y = shares / shares.sum(-1, keepdims=True) @ v
        self.scales.of[f"{name}.v_proj"] = _fit(v)
        y = y.transpose(2, 0, 1, 3).reshape(len(x), -1)
        return self._linear(f"{name}.o_proj", y, is_scaled=True)

    def _mlp(self, name: str, x: Array) -> Array:
        gate = self._linear(f"{name}.gate_proj", x)
        up = self._linear(f"{name}.up_proj", x, is_scaled=True)
        is_gelu = self._config.family.is_gemma
        turn = (2 / math.pi) ** 0.5 * (gate + 0.044715 * gate**3) if is_gelu else gate / 2
        y = gate / 2 * (1 + np.tanh(turn)) * up
        self.scales.of[f"{name}.up_proj"] = min(_fit(up), _fit(y))
        return self._linear(f"{name}.down_proj", y, is_scaled=True)

    def _linear(self, name: str, x: Array, *, is_scaled: bool = False) -> Array:
        y = x @ self._weights.read(f"{name}.weight").T
        y += self._weights.read(f"{name}.bias") if f"{name}.bias" in self._weights.shapes else 0
        return y if is_scaled else _watch(name, y)

    def _norm(self, name: str, x: Array, *, is_scaled: bool = False) -> Array:
        gain = self._weights.read(f"{name}.weight") + self._config.family.is_gemma
        y = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + self._config.rms_norm_eps) * gain
        return y if is_scaled else _watch(name, y)


def _fit(values: Array) -> float:
    """The greatest power of two, up to 1, that brings them under the ceiling."""
    return 2.0 ** -math.ceil(math.log2(max(np.abs(values).max() / _CEILING, 1)))


def _watch(name: str, values: Array) -> Array:
    if (peak := np.abs(values).max()) > 2 * _CEILING:
        message = "%s reaches %.0f, and cannot be scaled. Run `verify --engine numpy-fp16`."
        _log.warning(message, name, peak)
    return values
