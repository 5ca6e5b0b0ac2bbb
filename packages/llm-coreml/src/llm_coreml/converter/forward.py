"""The model in NumPy and fp32, a block at a time: to find its peaks, and to calibrate on."""

import math
from functools import cache

import numpy as np

from coreml_model_kit.converter import Multiply, Past, Rotated, Source
from coreml_model_kit.llm_names import TOKENS
from llm_coreml.converter.config import Config
from mlprogram.types import Array


def rotate(config: Config, weights: Source) -> Source:
    """Gemma's weights stay as they are: no rotation passes through the gains after its blocks."""
    if config.family.is_gemma:
        return weights
    readers, values, writers = dict[str, str](), dict[str, str](), set[str]()
    for (attention, first, _), (mlp, second, _) in map(config.blocks, config.layers):
        readers |= {f"{attention}.{part}_proj": first for part in "qkv"}
        readers |= {f"{mlp}.{part}_proj": second for part in ("gate", "up")}
        values[f"{attention}.v_proj"] = f"{attention}.o_proj"
        writers |= {f"{attention}.o_proj", f"{mlp}.down_proj"}
    size = config.head_dim
    return Rotated(weights, readers=readers, writers=writers, values=values, head_size=size)


class Forward:
    """The kit's `Network`. Inside a block, the texts lie end to end: [texts x T, width]."""

    def __init__(self, config: Config, weights: Source) -> None:
        self.config, self.weights = config, weights
        self._blocks = {b: (i, n, after) for i in config.layers for b, n, after in config.blocks(i)}
        self.blocks = list(self._blocks)
        self._vector, self._rope = cache(weights.read), cache(config.rope_tables)
        self._token = cache(lambda id: weights.read(TOKENS, slice(id, id + 1))[0])

    def see(self, name: str, values: Array) -> Array:
        """Each module's output passes through here."""
        return values

    def scores(self, layer: int, q: Array, k: Array) -> Array:
        return q @ k.swapaxes(-1, -2)

    def embed(self, ids: Array) -> Array:
        rows = np.array([[self._token(id) for id in text] for text in ids.tolist()])
        return self.see("stream", rows * self.config.embedding_scale)

    def run(self, block: str, h: Array, multiply: Multiply, past: Past | None = None) -> Array:
        def linear(part: str, x: Array) -> Array:
            name = f"{block}.{part}_proj"
            y = multiply(f"{name}.weight", x)
            y += self._vector(f"{name}.bias") if f"{name}.bias" in self.weights.shapes else 0
            return self.see(name, y)

        layer, norm, after = self._blocks[block]
        x = self._norm(norm, h.reshape(-1, h.shape[-1]))
        if block.endswith("mlp"):
            y = self._activate(linear("gate", x))
            y = linear("down", self.see(block, np.multiply(y, linear("up", x), out=y)))
        else:
            # [texts, kv heads, heads that share each, T, size]
            shape = (*h.shape[:2], self.config.kv_heads, -1, self.config.head_dim)
            q, k, v = (linear(part, x).reshape(shape).transpose(0, 2, 3, 1, 4) for part in "qkv")
            y = self._attend(layer, block, q, k, v, past)
            y = linear("o", self.see(block, y.transpose(0, 3, 1, 2, 4).reshape(len(x), -1)))
        y = self.see("stream", self._norm(after, y) if after else y)
        return self.see("stream", h + y.reshape(h.shape))

    def finish(self, h: Array) -> Array:
        if isinstance(self.weights, Rotated):
            h = self.weights.rotation.undo(h)
        return self._norm("norm", h)

    def cap(self, logits: Array) -> Array:
        cap = self.config.logit_cap
        return cap * np.tanh(logits / cap) if cap else logits

    def _attend(
        self, layer: int, name: str, q: Array, k: Array, v: Array, past: Past | None
    ) -> Array:
        config, kind = self.config, self.config.kinds[layer]
        positions = np.arange(q.shape[-2]) + (past.count if past else 0)
        if config.family.has_qk_norm:
            q, k = self._norm(f"{name}.q_norm", q), self._norm(f"{name}.k_norm", k)
        if config.has_rope[layer]:
            cos, sin = (
                table[positions].astype("f") for table in self._rope(positions[-1] + 1)[kind]
            )
            sin[:, : (half := config.head_dim // 2)] *= -1
            q, k = (each * cos + np.roll(each, half, -1) * sin for each in (q, k))
        if past:
            k, v = past.extend(f"{name}.k", k), past.extend(f"{name}.v", v)
        scores = self.scores(layer, q * config.query_scale, k)
        age = positions[:, None] - np.arange(k.shape[-2])
        is_seen = (age >= 0) & (age < (config.windows[kind.mask] or math.inf))
        scores += np.where(is_seen, 0, -np.inf).astype("f")
        scores -= scores.max(-1, keepdims=True)
        return np.exp(scores, out=scores) @ v / scores.sum(-1, keepdims=True)

    def _activate(self, gate: Array) -> Array:
        half = gate / 2
        is_gelu = self.config.family.is_gemma
        y = np.tanh((2 / math.pi) ** 0.5 * gate * (1 + 0.044715 * gate * gate) if is_gelu else half)
        y += 1
        return np.multiply(y, half, out=y)

    def _norm(self, name: str, x: Array) -> Array:
        gain = self._vector(f"{name}.weight") + self.config.family.is_gemma
        size = np.sqrt(np.square(x).mean(-1, keepdims=True) + self.config.rms_norm_eps)
        return self.see(name, x / size * gain)
