"""GPT-2, and the two graphs around it: one with a KV cache in its states, and one without.

Two Swift callers of the first are known, and they disagree. One sends a mask as wide as its ids,
and expects the model to remember the position. The other sends a wide mask whose ones count the
whole sequence. The range form serves both, and the second rule is also how to rewind.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

from coreml_model_kit.converter import (
    Function,
    Input,
    KVCache,
    Matrix,
    Range,
    State,
    Tensor,
    Weight,
    layers,
    scope,
    where,
)
from mlprogram.types import Array
from zenz_coreml import contract
from zenz_coreml.contract import (
    ATTENTION_MASK,
    INPUT_IDS,
    KEY_CACHE,
    LOGITS,
    PAST_LENGTH,
    VALUE_CACHE,
)
from zenz_coreml.converter.checkpoint import Config


@dataclass(frozen=True)
class GPT2:
    config: Config
    matrices: Mapping[str, Matrix]
    vectors: Mapping[str, Array]

    def __call__(
        self, ids: Tensor, positions: Tensor, mask: Tensor, cache: KVCache | None = None
    ) -> Tensor:
        """ids: [1, T], positions: [T], mask: [T, keys] -> logits [1, T, vocabulary]."""
        tokens = self._table("wte")
        with scope("embed"):
            h = layers.embedding(tokens, ids)
            h = h + layers.embedding(self._table("wpe"), positions)
        for layer in range(self.config.n_layer):
            with scope(f"h.{layer}.attn"):
                h = h + self._attention(layer, self._norm(f"h.{layer}.ln_1", h), mask, cache)
            with scope(f"h.{layer}.mlp"):
                h = h + self._mlp(layer, self._norm(f"h.{layer}.ln_2", h))
        with scope("lm_head"):
            return layers.linear(self._norm("ln_f", h), tokens)

    def _attention(self, layer: int, x: Tensor, mask: Tensor, cache: KVCache | None) -> Tensor:
        qkv = self._linear(f"h.{layer}.attn.c_attn", x).split(3)
        q, k, v = (layers.split_heads(each, self.config.n_head) for each in qkv)
        if cache is not None:
            k, v = cache.update(layer, k, v)  # [1, heads, context, size]
        y = layers.attention(q, k, v, mask, scale=self.config.head_size**-0.5)
        return self._linear(f"h.{layer}.attn.c_proj", layers.merge_heads(y))

    def _mlp(self, layer: int, x: Tensor) -> Tensor:
        hidden = layers.gelu(self._linear(f"h.{layer}.mlp.c_fc", x), tanh=True)
        return self._linear(f"h.{layer}.mlp.c_proj", hidden)

    def _table(self, name: str) -> Weight:
        return cast(Weight, self.matrices[f"{name}.weight"])  # one constant, with no row scales

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return layers.linear(x, self.matrices[f"{name}.weight"], self.vectors[f"{name}.bias"])

    def _norm(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self.vectors[f"{name}.weight"], self.vectors[f"{name}.bias"]
        return layers.layer_norm(x, weight, bias, self.config.layer_norm_epsilon)


def stateful(model: GPT2, context: int, shapes: contract.Shapes) -> Function:
    fixed = shapes == "fixed"

    def forward(inputs: Mapping[str, Tensor], states: Mapping[str, State]) -> dict[str, Tensor]:
        ids, mask = inputs[INPUT_IDS], inputs[ATTENTION_MASK]
        active = mask.sum(1, keepdims=False)  # [1]
        if fixed:
            start = positions = (active - 1).maximum(0)
            end = start + 1
        else:
            length = ids.length(1)
            remembered = states[PAST_LENGTH].read().astype("int32")
            start = where(mask.length(1) > length, (active - length).maximum(0), remembered)
            positions = start + layers.arange(length)
            end = states[PAST_LENGTH].write(start + length).astype("int32")
        cache = KVCache(states[KEY_CACHE], states[VALUE_CACHE], start, end)
        visible = layers.causal_mask(positions, layers.arange(context))
        return {contract.LOGITS: model(ids, positions, visible, cache)}

    config, widest = model.config, contract.mask_length(context, shapes)
    cache_shape = (config.n_layer, 1, config.n_head, context, config.head_size)
    caches = {KEY_CACHE: cache_shape, VALUE_CACHE: cache_shape}
    return Function(
        inputs={
            INPUT_IDS: Input("int32", (1, 1 if fixed else Range(1, context))),
            ATTENTION_MASK: Input("int32", (1, widest if fixed else Range(1, widest))),
        },
        states=caches if fixed else {**caches, PAST_LENGTH: (1,)},
        forward=forward,
    )


def stateless(model: GPT2, context: int) -> Function:
    def forward(inputs: Mapping[str, Tensor], _: Mapping[str, State]) -> dict[str, Tensor]:
        ids = inputs[INPUT_IDS]
        positions = layers.arange(ids.length(1))
        return {LOGITS: model(ids, positions, layers.causal_mask(positions, positions))}

    return Function(inputs={INPUT_IDS: Input("int32", (1, Range(1, context)))}, forward=forward)
