"""The speech model's two graphs. Each is a GPT-2 stack with rotary positions."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from coreml_model_kit.converter import (
    Function,
    Input,
    KVCache,
    Range,
    Recipe,
    State,
    Tensor,
    constant,
    index_vector,
    layers,
    op,
    scope,
    where,
)
from mlprogram.types import Array, Shape
from moss_tts_coreml import contract
from moss_tts_coreml.architecture import SpeechConfig
from moss_tts_coreml.checkpoint import Weights
from moss_tts_coreml.contract import KEY_CACHE, VALUE_CACHE, Token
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


def _audio_tables(config: SpeechConfig, weights: Weights) -> Array:
    """[codebooks, codebook size, width]."""
    return np.stack([weights[f"audio_embeddings.{c}.weight"] for c in range(config.n_vq)])


def global_decoder(config: SpeechConfig, weights: Weights, recipe: Recipe) -> Function:
    """From rows of a text id and a code for each codebook, to the last row's hidden state."""
    network = Network(weights, "fp16", recipe)
    stack = Stack("transformer", config, network, contract.CONTEXT)

    def forward(inputs: Mapping[str, Tensor], states: Mapping[str, State]) -> dict[str, Tensor]:
        rows = inputs[contract.INPUT_IDS]  # [1, T, 1 + codebooks]
        text_table = network.stored(weights["transformer.wte.weight"], "transformer.wte")
        # Each codebook gains a row of zeros, which is what the padding code looks up.
        tables = network.stored(_audio_tables(config, weights), "audio_embeddings")
        audio_table = np.pad(tables, ((0, 0), (0, 1), (0, 0))).reshape(-1, config.n_embd)
        offsets = np.arange(config.n_vq) * (config.codebook_size + 1)
        with scope("embed"):
            text = layers.embedding(text_table, rows[..., 0]).astype("fp32")
            audio = layers.embedding(audio_table, rows[..., 1:] + offsets).astype("fp32")
            x = text + audio.sum(2, keepdims=False)  # [1, T, width]
        return {contract.HIDDEN: stack(x, inputs[contract.POSITION], rows.length(1), states)}

    return Function(
        inputs={
            contract.INPUT_IDS: Input(
                "int32", (1, Range(1, contract.PREFILL_LIMIT), 1 + config.n_vq)
            ),
            contract.POSITION: Input("int32", (1,)),
        },
        states=stack.states,
        forward=forward,
    )


def local_decoder(config: SpeechConfig, weights: Weights) -> Function:
    """One step of a frame. Step 0 decides whether to go on, and the others give codes.

    A step sees only the positions up to its own, so the last frame's cache needs no clearing.
    """
    stack = Stack("local_transformer", config, Network(weights, "fp32"), 1 + config.n_vq)
    size, width = config.codebook_size, config.n_embd

    def forward(inputs: Mapping[str, Tensor], states: Mapping[str, State]) -> dict[str, Tensor]:
        step = inputs[contract.STEP]
        # One copy serves as the embeddings and as the heads. Of the text table, two rows are used.
        tables = _audio_tables(config, weights).reshape(-1, width)
        choices = weights["transformer.wte.weight"][[Token.AUDIO_ASSISTANT_SLOT, Token.AUDIO_END]]
        with scope("embed"):
            row = ((step - 2) * size + inputs[contract.PREVIOUS_TOKEN]).maximum(0)
            x = where(step.reshape(1, 1) > 1, layers.embedding(tables, row), choices[:1])
            x = where(step.reshape(1, 1) > 0, x, inputs[contract.GLOBAL_HIDDEN])
        y = stack(x.reshape(1, 1, width), step, 1, states)
        with scope("heads"):
            first = index_vector([(step - 1).maximum(0) * size, 0])
            head = op("slice_by_size", x=constant(tables), begin=first, size=[size, width])
            return {
                contract.TEXT_LOGITS: layers.linear(y, choices),
                contract.AUDIO_LOGITS: op("matmul", x=y, y=head, transpose_y=True),
            }

    return Function(
        inputs={
            contract.GLOBAL_HIDDEN: Input("fp32", (1, width)),
            contract.PREVIOUS_TOKEN: Input("int32", (1,)),
            contract.STEP: Input("int32", (1,)),
        },
        states=stack.states,
        forward=forward,
    )
