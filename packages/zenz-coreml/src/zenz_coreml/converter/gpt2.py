"""The network that the stateless and the stateful graph share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

from coreml_model_kit.converter import KVCache, Matrix, Tensor, Weight, layers, scope
from mlprogram.types import Array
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
