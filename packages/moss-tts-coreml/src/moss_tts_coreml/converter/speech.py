"""The GPT-2 stack with rotary positions that the global and the local decoder each have."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from coreml_model_kit.converter import KVCache, State, Tensor, layers, scope
from mlprogram.types import Array, Shape
from moss_tts_coreml.architecture import SpeechConfig
from moss_tts_coreml.checkpoint import Weights
from moss_tts_coreml.contract import KEY_CACHE, VALUE_CACHE
from moss_tts_coreml.converter.network import Attention, Network, rotary


@dataclass(frozen=True)
class Stack:
    name: str
    config: SpeechConfig
    network: Network
    context: int

    @property
    def states(self) -> dict[str, Shape]:
        depth, heads = self.config.depths[self.name], self.config.n_head
        shape = (depth, 1, heads, self.context, self.config.n_embd // heads)
        return {KEY_CACHE: shape, VALUE_CACHE: shape}

    def __call__(
        self, x: Tensor, start: Tensor, length: Tensor | int, states: Mapping[str, State]
    ) -> Tensor:
        """x: fp32 [1, length, width], from position `start` [1] on -> the last row, [1, width]."""
        config, network, eps = self.config, self.network, self.config.layer_norm_epsilon
        with scope("positions"):
            positions = start + layers.arange(length)
            shared = Attention(
                config.n_head,
                *rotary(positions, config.n_embd // config.n_head, config.rope_base),
                layers.causal_mask(positions, layers.arange(self.context), network.dtype),
                KVCache(states[KEY_CACHE], states[VALUE_CACHE], start, start + length),
            )
        for layer in range(config.depths[self.name]):
            block = f"{self.name}.h.{layer}"
            with scope(f"h.{layer}.attn"):
                y = network.norm(f"{block}.ln_1", x, eps)
                y = network.attend(f"{block}.attn.c_attn", y, layer, shared)
                x = x + network.linear(f"{block}.attn.c_proj", y).astype("fp32")
            with scope(f"h.{layer}.mlp"):
                y = network.linear(f"{block}.mlp.fc_in", network.norm(f"{block}.ln_2", x, eps))
                y = network.linear(f"{block}.mlp.fc_out", layers.gelu(y, tanh=True))
                x = x + y.astype("fp32")
        with scope("ln_f"):
            return network.norm(f"{self.name}.ln_f", x[:, -1], eps)


def audio_tables(config: SpeechConfig, weights: Weights) -> Array:
    """[codebooks, codebook size, width]."""
    return np.stack([weights[f"audio_embeddings.{c}.weight"] for c in range(config.n_vq)])
