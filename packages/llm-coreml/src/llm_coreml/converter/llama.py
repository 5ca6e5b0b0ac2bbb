"""Llama, and the families that differ from it by a few traits. T is the tokens in a call."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial, reduce

from coreml_model_kit.converter import (
    ALL,
    BLOCK,
    Architecture,
    Block,
    Call,
    RotatedStream,
    RotatedValues,
    Source,
    Tensor,
    layers,
    part_width,
)
from coreml_model_kit.llm_names import CACHE, HIDDEN, TOKEN_EMBEDDING, TOKENS, Attention
from llm_coreml.converter.config import BlockNames, Config
from mlprogram.types import Array, Shape

STREAM = "stream"  # the name under which the residual stream and its addends are watched
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": layers.silu,
    "gelu_pytorch_tanh": partial(layers.gelu, tanh=True),
}


@dataclass
class Scales:
    """What keeps activations inside fp16. See `headroom`.

    `before` and `after` have the factors of modules' inputs and outputs, if not 1. `centres` has
    what is taken off the keys of a layer: [kv heads, 1, size]. `spiky` is the architecture's.
    """

    stream: float = 1.0
    before: dict[str, float] = field(default_factory=dict)
    after: dict[str, float] = field(default_factory=dict)
    centres: dict[str, Array] = field(default_factory=dict)
    spiky: set[str] = field(default_factory=set)


def rotate(config: Config, weights: Source, bits: float) -> Source:
    """The weights as they are best rounded to this mean width.

    A rotated stream costs no op, but its norms' gains make the matrices' columns uneven, and so
    their errors larger. Below 8 bits it pays to rotate each norm's output in the graph instead.
    """
    if bits == 16:
        return weights
    blocks = [block for layer in config.layers for block in config.blocks(layer)]
    values = {block.inner: block.last for block in blocks if block.inner.endswith("v_proj")}
    weights = RotatedValues(weights, values, config.head_dim)
    if bits < 8 or config.family.has_post_norms:  # no rotation passes through those norms' gains
        return weights
    readers = {reader: block.norm for block in blocks for reader in block.readers}
    return RotatedStream(weights, readers, {block.last for block in blocks})


class Llama(Architecture):
    def __init__(self, config: Config, weights: Source, scales: Scales) -> None:
        self.config, self.weights, self._scales = config, weights, scales
        self.tables, self.spiky = {TOKEN_EMBEDDING: TOKENS}, scales.spiky
        self.windows, self.logit_cap = config.windows, config.logit_cap
        # Granite's whole factor would make many of the queries' weights subnormal in fp16.
        least = 0 if config.family.has_qk_norm else config.head_dim**-0.5
        self._stored_query_scale = max(config.query_scale, least)
        self._vector = cache(weights.read)
        self.blocks: list[Block] = []
        for layer in config.layers:
            mixer, mlp = config.blocks(layer)
            for names, body in ((mixer, partial(self._mix, layer)), (mlp, self._mlp)):
                run = partial(self._block, names, body)
                writer = None if names.post_norm else f"{names.last}.weight"
                self.blocks.append(Block(names.name, layer, run, writer))

    def rope_tables(self, positions: int) -> dict[Attention, tuple[Array, Array]]:
        return self.config.rope_tables(positions)

    def inputs(self, layers: range, tokens: int, context: int) -> dict[str, Shape]:
        config, source = self.config, HIDDEN if layers.start else TOKEN_EMBEDDING
        shapes: dict[str, Shape] = {source: (1, tokens, config.hidden_size)}
        for layer in (each for each in layers if each in config.kinds):
            shapes[config.kinds[layer].mask] = (1, 1, tokens, context)
            for name in config.kinds[layer].rotation if config.has_rope[layer] else ():
                shapes[name] = (1, 1, tokens, config.head_dim)
        return shapes

    def states(self, layers: range, context: int) -> dict[str, Shape]:
        return {CACHE: (2 * len(layers), self.config.kv_heads, context, self.config.head_dim)}

    def matrix(self, name: str) -> Array:
        module = name.removesuffix(".weight")
        return self.weights.read(name) * (self._scale(module) / self._scales.before.get(module, 1))

    def as_token_rows(self, head_rows: Array) -> Array:
        rows = head_rows / self.config.logit_scale
        return self.weights.rotation(rows) if isinstance(self.weights, RotatedStream) else rows

    def input_block(self, name: str) -> int:
        """1 where `rotate` has turned the input already."""
        columns = self.weights.shapes[name][1]
        if name.endswith(("down_proj.weight", "conv.out_proj.weight")):
            return math.gcd(BLOCK, columns, part_width(columns))
        if name.endswith("o_proj.weight") or isinstance(self.weights, RotatedStream):
            return 1
        return math.gcd(BLOCK, columns)

    def embed(self, call: Call) -> None:
        scale = self.config.embedding_scale * self._scales.stream
        call.values[HIDDEN] = call.watch(STREAM, call.values.pop(TOKEN_EMBEDDING) * scale)

    def finish(self, call: Call) -> Tensor:
        """The last norm. A rotated stream turns back before the gain, to be upstream's again."""
        h, weights, stream = call.values[HIDDEN], self.weights, self._scales.stream
        if not isinstance(weights, RotatedStream):
            return self._norm(call, "norm", h, stream)
        h = layers.rms_norm(h, None, self.config.rms_norm_eps * stream**2)
        back = (
            call.vector("norm", m.T) for m in (weights.rotation.within, weights.rotation.across)
        )
        return call.watch("norm", layers.mix(h, *back) * self._gain(call, "norm", 1))

    def _block(
        self, names: BlockNames, body: Callable[[Call, str, Tensor], Tensor], call: Call
    ) -> None:
        h, stream = call.values[HIDDEN], self._scales.stream
        y = body(call, names.name, self._norm(call, names.norm, h, stream))
        if names.post_norm:
            y = self._norm(call, names.post_norm, y, self._scale(names.last), stream)
        call.values[HIDDEN] = call.watch(STREAM, h + call.watch(STREAM, y))

    def _mix(self, layer: int, call: Call, name: str, x: Tensor) -> Tensor:
        """How a token sees earlier ones: by attention."""
        config, kind, values = self.config, self.config.kinds[layer], call.values

        def rotated(part: str, heads: int) -> Tensor:  # [texts, heads, T, size]
            y = layers.split_heads(self._linear(call, f"{name}.{part}_proj", x), heads)
            if config.family.has_qk_norm:
                norm = f"{name}.{part}_norm"
                y = self._norm(call, norm, y, 1, self._scale(norm))
            if part == "q" and config.query_scale != self._stored_query_scale:
                y *= config.query_scale / self._stored_query_scale
            cos, sin = kind.rotation
            y = layers.rope(y, values[cos], values[sin]) if config.has_rope[layer] else y
            return call.watch(f"{name}.{part}", y)

        q, k = rotated("q", config.heads), rotated("k", config.kv_heads)
        if name in self._scales.centres:
            k = k - self._scales.centres[name][None]
        v = layers.split_heads(self._linear(call, f"{name}.v_proj", x), config.kv_heads)
        k, v = call.store(CACHE, k, v)  # [texts, kv heads, context, size]
        y = layers.grouped_attention(q, k, v, values[kind.mask])
        return self._linear(call, f"{name}.o_proj", y)

    def _mlp(self, call: Call, name: str, x: Tensor) -> Tensor:
        activate, results = _ACTIVATIONS[self.config.family.activation], []
        for part in call.parts(self.config.intermediate_size):
            gate = activate(self._linear(call, f"{name}.gate_proj", x, rows=part))
            y = gate * self._linear(call, f"{name}.up_proj", x, rows=part)
            results.append(self._linear(call, f"{name}.down_proj", y, columns=part))
        return reduce(operator.add, results)

    def _linear(
        self, call: Call, name: str, x: Tensor, rows: slice = ALL, columns: slice = ALL
    ) -> Tensor:
        bias = None
        if f"{name}.bias" in self.weights.shapes and not columns.start:
            bias = call.vector(name, self._vector(f"{name}.bias")[rows] * self._scale(name))
        return call.watch(name, call.linear(f"{name}.weight", x, bias, rows, columns))

    def _norm(self, call: Call, name: str, x: Tensor, given: float, wanted: float = 1) -> Tensor:
        """x is the model's value times `given`, and the result is the model's times `wanted`."""
        eps = self.config.rms_norm_eps * given**2
        return call.watch(name, layers.rms_norm(x, self._gain(call, name, wanted), eps))

    def _gain(self, call: Call, norm: str, scale: float) -> Array:
        gain = self._vector(f"{norm}.weight") + self.config.family.gain_offset
        return call.vector(norm, gain * scale)

    def _scale(self, module: str) -> float:
        """Of a module's output. Scaling the queries, not the scores, keeps their product small."""
        last_of_queries = "q_norm" if self.config.family.has_qk_norm else "q_proj"
        if module.endswith(last_of_queries):
            return self._stored_query_scale
        return self._scales.after.get(module, 1)
