"""The network that the decode and the prefill graphs share. T is the number of tokens in a call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from coreml_model_kit.converter import Matrix, Tensor, constant, layers, scope
from gemma_ru_coreml.converter.config import Config

KeysAndValues = tuple[Tensor, Tensor]


@dataclass(frozen=True, kw_only=True)
class LayerInputs:
    """What a layer needs besides the hidden states.

    A layer with a cache calls `store` with its new rows [1, kv heads, T, size], and gets the whole
    context's. A layer without one has them in `shared`.
    """

    mask: Tensor  # [1, 1, T, context]
    cos: Tensor  # [1, 1, T, size]
    sin: Tensor
    per_layer_inputs: Tensor  # [1, layers, T, width]
    store: Callable[[int, Tensor, Tensor], KeysAndValues]
    shared: KeysAndValues | None


@dataclass(frozen=True)
class Gemma4:
    config: Config
    weights: Mapping[str, Matrix]

    def embed(self, tokens: Tensor, per_layer: Tensor) -> tuple[Tensor, Tensor]:
        """Rows of the two tables -> hidden [1, T, hidden] and inputs [1, layers, T, width]."""
        width = self.config.hidden_size_per_layer_input
        shape = (1, -1, len(self.config.kinds), width)
        with scope("embed"):
            # Upstream scales the rows up before this projection and down after it.
            projected = self._linear("per_layer_model_projection", tokens).reshape(*shape)
            projected = self._norm("per_layer_projection_norm", projected)
            inputs = (projected + per_layer.reshape(*shape) * width**0.5) * 0.5**0.5
            return tokens * self.config.hidden_size**0.5, inputs.transpose(0, 2, 1, 3)

    def layer(self, layer: int, h: Tensor, given: LayerInputs) -> Tensor:
        """h: [1, T, hidden] -> the same."""
        name = f"layers.{layer}"
        with scope(f"{name}.self_attn"):
            y = self._attention(layer, self._norm(f"{name}.input_layernorm", h), given)
            h = h + self._norm(f"{name}.post_attention_layernorm", y)
        with scope(f"{name}.mlp"):
            x = self._norm(f"{name}.pre_feedforward_layernorm", h)
            y = self._gate(f"{name}.mlp.gate_proj", x) * self._linear(f"{name}.mlp.up_proj", x)
            y = self._linear(f"{name}.mlp.down_proj", y)
            h = h + self._norm(f"{name}.post_feedforward_layernorm", y)
        with scope(f"{name}.per_layer"):
            y = self._gate(f"{name}.per_layer_input_gate", h) * given.per_layer_inputs[:, layer]
            y = self._linear(f"{name}.per_layer_projection", y)
            h = h + self._norm(f"{name}.post_per_layer_input_norm", y)
            return h * constant(np.asarray(self.weights[f"{name}.layer_scalar"]))

    def final_norm(self, h: Tensor) -> Tensor:
        with scope("norm"):
            return self._norm("norm", h)

    def _attention(self, layer: int, x: Tensor, given: LayerInputs) -> Tensor:
        name = f"layers.{layer}.self_attn"
        heads, groups = self.config.num_attention_heads, self.config.num_key_value_heads

        def rotated(part: str, count: int) -> Tensor:
            split = layers.split_heads(self._linear(f"{name}.{part}_proj", x), count)
            return layers.rope(self._norm(f"{name}.{part}_norm", split), given.cos, given.sin)

        q = rotated("q", heads)  # [1, heads, T, size]
        if given.shared is None:
            v = layers.split_heads(self._linear(f"{name}.v_proj", x), groups)
            v = layers.rms_norm(v, None, self.config.rms_norm_eps)
            k, v = given.store(layer, rotated("k", groups), v)
        else:
            k, v = given.shared  # [1, kv heads, context, size]

        # Gemma 4 does not scale the scores.
        return self._linear(f"{name}.o_proj", layers.grouped_attention(q, k, v, given.mask))

    def _gate(self, name: str, x: Tensor) -> Tensor:
        return layers.gelu(self._linear(name, x), tanh=True)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return layers.linear(x, self.weights[f"{name}.weight"])

    def _norm(self, name: str, x: Tensor) -> Tensor:
        """By w, where Gemma 3 had 1 + w."""
        weight = np.asarray(self.weights[f"{name}.weight"])
        return layers.rms_norm(x, weight, self.config.rms_norm_eps)
