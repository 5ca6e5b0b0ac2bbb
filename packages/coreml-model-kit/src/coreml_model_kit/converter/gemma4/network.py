"""Gemma 4's text model. T is the number of tokens in a call."""

import math
from functools import cache, partial

from coreml_model_kit.converter.compression.rotation import BLOCK
from coreml_model_kit.converter.gemma4.config import Gemma4Config
from coreml_model_kit.converter.graph import layers
from coreml_model_kit.converter.graph.builder import scope
from coreml_model_kit.converter.graph.tensor import Tensor
from coreml_model_kit.converter.llm.architecture import Architecture, Block, Call, Source
from coreml_model_kit.llm_names import (
    FULL,
    HIDDEN,
    KINDS,
    PER_LAYER_EMBEDDING,
    PER_LAYER_INPUTS,
    SLIDING,
    TABLES,
    TOKEN_EMBEDDING,
    Attention,
)
from mlprogram.types import Array, Shape


class Gemma4(Architecture):
    def __init__(self, config: Gemma4Config, weights: Source) -> None:
        self.config, self.weights = config, weights
        self.tables = {tensor: f"{table}.weight" for tensor, table in TABLES.items()}
        self.windows = {FULL.mask: None, SLIDING.mask: config.sliding_window}
        self.logit_cap = config.final_logit_softcapping
        self.borders = (config.first_shared,)  # the layers from there on have no state
        self._read = cache(weights.read)
        kinds = {"self_attn": self._attention, "mlp": self._mlp, "per_layer": self._per_layer}
        self.blocks = [
            Block(f"layers.{layer}.{name}", layer, partial(run, layer))
            for layer in range(len(config.kinds))
            for name, run in kinds.items()
        ]

    def rope_tables(self, positions: int) -> dict[Attention, tuple[Array, Array]]:
        tables = {}
        for kind, rope in self.config.rope.items():
            size = self.config.head_dim[kind]
            frequencies = layers.rope_frequencies(size, rope.theta)
            frequencies[int(rope.share * size // 2) :] = 0  # these pairs do not turn
            tables[kind] = layers.rope_tables(frequencies, positions)
        return tables

    def inputs(self, layers: range, tokens: int, context: int) -> dict[str, Shape]:
        config, count = self.config, len(self.config.kinds)
        hidden, width = (1, tokens, config.hidden_size), config.hidden_size_per_layer_input
        shapes: dict[str, Shape]
        if layers.start == 0:
            shapes = {TOKEN_EMBEDDING: hidden, PER_LAYER_EMBEDDING: (1, tokens, count * width)}
        else:
            shapes = {HIDDEN: hidden, PER_LAYER_INPUTS: (1, count, tokens, width)}
        for kind in self._count_kinds(layers):
            shapes[kind.mask] = (1, 1, tokens, context)
            shapes |= dict.fromkeys(kind.rotation, (1, 1, tokens, config.head_dim[kind]))
            if layers.start >= config.first_shared:
                shapes |= dict.fromkeys(kind.shared, (1, *self._cache_shape(kind, context)))
        return shapes

    def states(self, layers: range, context: int) -> dict[str, Shape]:
        if layers.start >= self.config.first_shared:
            return {}
        counts = self._count_kinds(layers).items()
        return {kind.cache: (2 * n, *self._cache_shape(kind, context)) for kind, n in counts}

    def input_block(self, name: str) -> int:
        """A norm with a gain follows each block, so no rotation can pass along the stream."""
        return math.gcd(BLOCK, self.weights.shapes[name][1])

    def embed(self, call: Call) -> None:
        """Also makes each layer's own input: [texts, layers, T, width]."""
        tokens, per_layer = (call.values.pop(name) for name in TABLES)
        width = self.config.hidden_size_per_layer_input
        shape = (tokens.shape[0], -1, len(self.config.kinds), width)
        with scope("embed"):
            # Upstream scales the rows up before this projection and down after it.
            projected = call.linear("per_layer_model_projection.weight", tokens).reshape(*shape)
            projected = self._norm(call, "per_layer_projection_norm", projected)
            inputs = (projected + per_layer.reshape(*shape) * width**0.5) * 0.5**0.5
            call.values[HIDDEN] = tokens * self.config.hidden_size**0.5
            call.values[PER_LAYER_INPUTS] = inputs.transpose(0, 2, 1, 3)

    def finish(self, call: Call) -> Tensor:
        return self._norm(call, "norm", call.values[HIDDEN])

    def _attention(self, layer: int, call: Call) -> None:
        config, values, kind = self.config, call.values, self.config.kinds[layer]
        name, groups = f"layers.{layer}.self_attn", config.num_key_value_heads
        x = self._norm(call, f"layers.{layer}.input_layernorm", values[HIDDEN])

        def heads(part: str, count: int) -> Tensor:  # [texts, count, T, size]
            return layers.split_heads(call.linear(f"{name}.{part}_proj.weight", x), count)

        def rotated(part: str, count: int) -> Tensor:
            cos, sin = (values[each] for each in kind.rotation)
            return layers.rope(
                self._norm(call, f"{name}.{part}_norm", heads(part, count)), cos, sin
            )

        q = rotated("q", config.num_attention_heads)
        if layer >= config.first_shared:
            k, v = (values[each] for each in kind.shared)  # [texts, kv heads, context, size]
        else:
            v = layers.rms_norm(heads("v", groups), None, config.rms_norm_eps)
            k, v = call.store(kind.cache, rotated("k", groups), v)
            if layer == config.producer(kind) and kind in config.kinds[config.first_shared :]:
                values.update(zip(kind.shared, (k, v), strict=True))
        y = layers.grouped_attention(q, k, v, values[kind.mask])  # Gemma 4 does not scale scores
        y = call.linear(f"{name}.o_proj.weight", y)
        values[HIDDEN] += self._norm(call, f"layers.{layer}.post_attention_layernorm", y)

    def _mlp(self, layer: int, call: Call) -> None:
        name = f"layers.{layer}"
        x = self._norm(call, f"{name}.pre_feedforward_layernorm", call.values[HIDDEN])
        gate = layers.gelu(call.linear(f"{name}.mlp.gate_proj.weight", x), tanh=True)
        y = gate * call.linear(f"{name}.mlp.up_proj.weight", x)
        y = call.linear(f"{name}.mlp.down_proj.weight", y)
        call.values[HIDDEN] += self._norm(call, f"{name}.post_feedforward_layernorm", y)

    def _per_layer(self, layer: int, call: Call) -> None:
        name, h = f"layers.{layer}", call.values[HIDDEN]
        gate = layers.gelu(call.linear(f"{name}.per_layer_input_gate.weight", h), tanh=True)
        y = gate * call.values[PER_LAYER_INPUTS][:, layer]
        y = call.linear(f"{name}.per_layer_projection.weight", y)
        h += self._norm(call, f"{name}.post_per_layer_input_norm", y)
        call.values[HIDDEN] = h * call.vector(name, self._read(f"{name}.layer_scalar"))

    def _norm(self, call: Call, name: str, x: Tensor) -> Tensor:
        """By w, where Gemma 3 had 1 + w."""
        gain = call.vector(name, self._read(f"{name}.weight"))
        return layers.rms_norm(x, gain, self.config.rms_norm_eps)

    def _count_kinds(self, layers: range) -> dict[Attention, int]:
        kinds = self.config.kinds[layers.start : layers.stop]
        return {kind: kinds.count(kind) for kind in KINDS if kind in kinds}

    def _cache_shape(self, kind: Attention, context: int) -> Shape:
        return self.config.num_key_value_heads, context, self.config.head_dim[kind]
