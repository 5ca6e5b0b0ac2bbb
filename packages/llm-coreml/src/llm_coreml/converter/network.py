"""A chunk of layers. Its functions differ only in the context, and in T, the tokens in a call."""

import math
import operator
from collections.abc import Mapping
from functools import cache, reduce

from coreml_model_kit.converter import (
    BLOCK,
    Compressor,
    Function,
    Input,
    Rotated,
    State,
    Tensor,
    cut,
    layers,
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


def input_block(config: Config, bits: float, name: str) -> int:
    """The blocks in which the graph rotates a matrix's input, where no other weights can do it."""
    is_down = name.endswith("down_proj.weight")
    if bits >= 8 or not (is_down or config.family.is_gemma):
        return 1
    columns = config.layer_shapes()[name.split(".", 2)[2]][1]
    return math.gcd(BLOCK, columns, _mlp_step(config) if is_down else 0)


def _mlp_step(config: Config) -> int:
    """An MLP goes in parts, if it is wider than the Neural Engine can sum over."""
    return math.ceil(config.intermediate_size / math.ceil(config.intermediate_size / MAX_AXIS))


class Chunk:
    """It fetches each matrix once, so that its functions share the stored bytes."""

    def __init__(self, config: Config, compressor: Compressor, scales: Scales, span: range) -> None:
        self._config, self._weights, self._scales = config, compressor.weights, scales
        self._span, self._matrix = span, cache(compressor.matrix)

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
                    x, is_mlp = self._norm(norm, h, stream), name.endswith("mlp")
                    if is_mlp:
                        y = self._mlp(name, x)
                    else:
                        y = self._attention(layer, x, inputs, states[CACHE], rows)
                    scale = self._scales.after[f"{name}.{'down' if is_mlp else 'o'}_proj"]
                    h = h + (self._norm(after, y, scale, stream) if after else y)
        if self._span.stop == len(config.layers):
            with scope("norm"):
                h = self._finish(h)
        return {HIDDEN_OUT: h}

    def _finish(self, h: Tensor) -> Tensor:
        """The last norm. A rotated stream turns back before the gain, to be upstream's again."""
        weights, stream = self._weights, self._scales.stream
        if not isinstance(weights, Rotated):
            return self._norm("norm", h, stream)
        h = layers.rms_norm(h, None, self._config.rms_norm_eps * stream**2)
        back = (to_fp16(m.T, "norm") for m in (weights.rotation.within, weights.rotation.across))
        return layers.mix(h, *back) * to_fp16(weights.read("norm.weight"), "norm")

    def _attention(
        self, layer: int, x: Tensor, inputs: Mapping[str, Tensor], cache: State, rows: slice
    ) -> Tensor:
        config, name, kind = self._config, f"layers.{layer}.self_attn", self._config.kinds[layer]

        def rotated(part: str, heads: int) -> Tensor:  # [1, heads, T, size]
            y = layers.split_heads(self._linear(f"{name}.{part}_proj", x), heads)
            if config.family.has_qk_norm:
                norm = f"{name}.{part}_norm"
                y = self._norm(norm, y, 1, self._scales.after.get(norm, 1))
            cos, sin = kind.rotation
            return layers.rope(y, inputs[cos], inputs[sin]) if config.has_rope[layer] else y

        q, k = rotated("q", config.heads), rotated("k", config.kv_heads)
        if layer in self._scales.centres:
            k = k - self._scales.centres[layer][None]
        v = layers.split_heads(self._linear(f"{name}.v_proj", x), config.kv_heads)
        k, v = store(cache, layer - self._span.start, rows, k, v)  # [1, kv heads, context, size]
        return self._linear(f"{name}.o_proj", layers.grouped_attention(q, k, v, inputs[kind.mask]))

    def _mlp(self, name: str, x: Tensor) -> Tensor:
        width, step, parts = self._config.intermediate_size, _mlp_step(self._config), []
        for part in (slice(start, start + step) for start in range(0, width, step)):
            gate = self._linear(f"{name}.gate_proj", x, rows=part)
            gate = (
                layers.gelu(gate, tanh=True) if self._config.family.is_gemma else layers.silu(gate)
            )
            y = gate * self._linear(f"{name}.up_proj", x, rows=part)
            parts.append(self._linear(f"{name}.down_proj", y, columns=part))
        return reduce(operator.add, parts)

    def _linear(self, name: str, x: Tensor, rows: slice = _ALL, columns: slice = _ALL) -> Tensor:
        """Its input and its output are the model's times their `Scales`."""
        bias = None
        if f"{name}.bias" in self._weights.shapes and not columns.start:
            scaled = self._weights.read(f"{name}.bias")[rows] * self._scales.after.get(name, 1)
            bias = to_fp16(scaled, name)
        return layers.linear(x, cut(self._matrix(f"{name}.weight"), rows, columns), bias)

    def _norm(self, name: str, x: Tensor, given: float, wanted: float = 1) -> Tensor:
        gain = (self._weights.read(f"{name}.weight") + self._config.family.is_gemma) * wanted
        return layers.rms_norm(x, to_fp16(gain, name), self._config.rms_norm_eps * given**2)
