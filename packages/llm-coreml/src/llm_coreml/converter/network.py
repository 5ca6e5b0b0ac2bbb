"""A chunk of layers. Its functions differ only in the context, and in T, the tokens in a call."""

import math
import operator
from collections.abc import Mapping
from functools import reduce

from coreml_model_kit.checkpoint import Weights
from coreml_model_kit.converter import (
    Function,
    Input,
    State,
    Tensor,
    Weight,
    layers,
    quantize,
    scope,
    store,
    to_fp16,
)
from coreml_model_kit.llm_names import CACHE, HIDDEN, HIDDEN_OUT, MAX_AXIS, POSITION
from llm_coreml.contract import TOKEN_EMBEDDING
from llm_coreml.converter.config import Config
from llm_coreml.converter.headroom import Scales
from mlprogram.types import Shape

_ALL = slice(None)


class Chunk:
    """It reads and compresses each matrix once, so that its functions share the stored bytes."""

    def __init__(
        self, config: Config, weights: Weights, scales: Scales, bits: int, span: range
    ) -> None:
        self._config, self._weights, self._scales = config, weights, scales
        self._span, self._bits = span, bits
        self._matrices: dict[tuple[str, int, int], Weight] = {}

    def __call__(self, tokens: int, context: int) -> Function:
        config, source = self._config, HIDDEN if self._span.start else TOKEN_EMBEDDING
        shapes: dict[str, Shape] = {source: (1, tokens, config.hidden_size)}
        for layer in self._span:
            shapes[config.kinds[layer].mask] = (1, 1, tokens, context)
            for name in config.kinds[layer].rotation if config.has_rope[layer] else ():
                shapes[name] = (1, 1, tokens, config.head_dim)
        inputs = {name: Input("fp16", shape) for name, shape in shapes.items()}
        return Function(
            inputs=inputs | {POSITION: Input("int32", (1,))},
            states={CACHE: (2 * len(self._span), config.kv_heads, context, config.head_dim)},
            forward=self._forward,
        )

    def _forward(
        self, inputs: Mapping[str, Tensor], states: Mapping[str, State]
    ) -> dict[str, Tensor]:
        """Between chunks, the hidden states [1, T, hidden] are the model's times `stream`."""
        config, stream = self._config, self._scales.stream
        h = inputs.get(HIDDEN)
        if h is None:
            h = inputs[TOKEN_EMBEDDING] * (config.embedding_scale * stream)
        rows = slice(inputs[POSITION], inputs[POSITION] + h.shape[1])
        for layer in self._span:
            for name, norm, after in config.blocks(layer):
                with scope(name):
                    x, scale = self._norm(norm, h, stream), self._scales.of.get(name, stream)
                    if name.endswith("mlp"):
                        y = self._mlp(name, x, scale)
                    else:
                        y = self._attention(layer, x, scale, inputs, states[CACHE], rows)
                    h = h + (self._norm(after, y, scale, stream) if after else y)
        if self._span.stop == len(config.layers):
            with scope("norm"):
                h = self._norm("norm", h, stream)
        return {HIDDEN_OUT: h}

    def _attention(
        self,
        layer: int,
        x: Tensor,
        scale: float,
        inputs: Mapping[str, Tensor],
        cache: State,
        rows: slice,
    ) -> Tensor:
        config, name = self._config, f"layers.{layer}.self_attn"
        kind, inner = config.kinds[layer], self._scales.of[f"{name}.v_proj"]

        def rotated(part: str, heads: int, factor: float) -> Tensor:  # [1, heads, T, size]
            is_normed = config.family.has_qk_norm
            y = self._linear(f"{name}.{part}_proj", x, 1, 1 if is_normed else factor)
            y = layers.split_heads(y, heads)
            y = self._norm(f"{name}.{part}_norm", y, 1, factor) if is_normed else y
            cos, sin = kind.rotation
            return layers.rope(y, inputs[cos], inputs[sin]) if config.has_rope[layer] else y

        # Scaling the queries here, not the scores later, keeps their product far from overflow.
        q, k = rotated("q", config.heads, config.query_scale), rotated("k", config.kv_heads, 1)
        if layer in self._scales.centres:
            k = k - self._scales.centres[layer][None]
        v = layers.split_heads(self._linear(f"{name}.v_proj", x, 1, inner), config.kv_heads)
        k, v = store(cache, layer - self._span.start, rows, k, v)  # [1, kv heads, context, size]
        y = layers.grouped_attention(q, k, v, inputs[kind.mask])
        return self._linear(f"{name}.o_proj", y, inner, scale)

    def _mlp(self, name: str, x: Tensor, scale: float) -> Tensor:
        """In parts, if it is wider than the Neural Engine can sum over."""
        width, inner = self._config.intermediate_size, self._scales.of[f"{name}.up_proj"]
        step, parts = math.ceil(width / math.ceil(width / MAX_AXIS)), []
        for part in (slice(start, start + step) for start in range(0, width, step)):
            gate = self._linear(f"{name}.gate_proj", x, 1, 1, rows=part)
            gate = (
                layers.gelu(gate, tanh=True) if self._config.family.is_gemma else layers.silu(gate)
            )
            y = gate * self._linear(f"{name}.up_proj", x, 1, inner, rows=part)
            parts.append(self._linear(f"{name}.down_proj", y, inner, scale, columns=part))
        return reduce(operator.add, parts)

    def _linear(
        self,
        name: str,
        x: Tensor,
        given: float,
        wanted: float,
        rows: slice = _ALL,
        columns: slice = _ALL,
    ) -> Tensor:
        """`x` is the model's value times `given`, and the result is the model's times `wanted`."""
        if (key := (name, rows.start, columns.start)) not in self._matrices:
            weight = self._weights.read(f"{name}.weight")[rows, columns] * (wanted / given)
            half = to_fp16(weight, name)
            self._matrices[key] = half if self._bits == 16 else quantize(weight, self._bits)
        bias = None
        if f"{name}.bias" in self._weights.shapes and not columns.start:
            bias = to_fp16(self._weights.read(f"{name}.bias")[rows] * wanted, name)
        return layers.linear(x, self._matrices[key], bias)

    def _norm(self, name: str, x: Tensor, given: float, wanted: float = 1) -> Tensor:
        gain = (self._weights.read(f"{name}.weight") + self._config.family.is_gemma) * wanted
        return layers.rms_norm(x, to_fp16(gain, name), self._config.rms_norm_eps * given**2)
