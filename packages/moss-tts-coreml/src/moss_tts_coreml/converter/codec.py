"""What the codec's two graphs share: transformer stages with sliding windows, a frame a call."""

from collections.abc import Iterable, Mapping

import numpy as np

from coreml_model_kit.converter import KVCache, State, Tensor, layers, op, scope
from mlprogram.types import Array, Shape
from moss_tts_coreml.architecture import (
    CODEC_NORM_EPSILON,
    DIRECTION,
    GAIN,
    CodecConfig,
    Patch,
    Stage,
)
from moss_tts_coreml.checkpoint import Weights
from moss_tts_coreml.converter.network import Attention, Network, rotary


def fold_weight_norm(config: CodecConfig, weights: Weights) -> dict[str, Array]:
    """The weights, with a plain matrix for each of the quantizer's projections."""
    folded = dict(weights)
    for name in config.projections():
        gain, direction = (weights[f"{name}.{part}"][..., 0] for part in (GAIN, DIRECTION))
        folded[f"{name}.weight"] = gain * unit_rows(direction)
    return folded


def unit_rows(matrix: Array) -> Array:
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True).clip(1e-12)


def stage_states(modules: Iterable[Patch | Stage]) -> dict[str, Shape]:
    return {
        name: (each.num_layers, 1, each.num_heads, each.slots, each.d_model // each.num_heads)
        for each in modules
        if isinstance(each, Stage)
        for name in each.states
    }


def run_stage(
    network: Network, stage: Stage, x: Tensor, frame: Tensor, states: Mapping[str, State]
) -> Tensor:
    """One frame: [1, tokens, in] -> [1, tokens, out]."""
    with scope(stage.name):
        shared = _window(network, stage, frame, states)
        x = network.linear(f"{stage.name}.input_proj", x).astype("fp32")
        for layer in range(stage.num_layers):
            name = f"{stage.name}.transformer.layers.{layer}"
            with scope(f"layers.{layer}.self_attn"):
                y = network.norm(f"{name}.norm1", x, CODEC_NORM_EPSILON)
                y = network.attend(f"{name}.self_attn.in_proj", y, layer, shared)
                y = network.linear(f"{name}.self_attn.out_proj", y)
                x = x + y.astype("fp32") * network.weights[f"{name}.layer_scale_1.scale"]
            with scope(f"layers.{layer}.ffn"):
                y = network.norm(f"{name}.norm2", x, CODEC_NORM_EPSILON)
                y = layers.gelu(network.linear(f"{name}.ffn.0", y), tanh=False)
                y = network.linear(f"{name}.ffn.2", y)
                x = x + y.astype("fp32") * network.weights[f"{name}.layer_scale_2.scale"]
        return network.linear(f"{stage.name}.output_proj", x)


def _window(
    network: Network, stage: Stage, frame: Tensor, states: Mapping[str, State]
) -> Attention:
    """The cache is a ring. A frame overwrites the oldest one, and nothing is ever shifted."""
    slots, start = stage.slots, frame * stage.tokens
    lap = op("floor_div", x=start, y=start.like(slots)) * slots  # the position in slot 0
    first = start - lap
    end, slot = first + stage.tokens, layers.arange(slots)
    # Slots past this frame are from the lap before, whose positions are negative on the first lap.
    keys = lap + slot - (slot >= end).astype("int32") * slots
    queries = start + layers.arange(stage.tokens)
    oldest = (queries - (stage.window - 1)).maximum(0)
    is_forgotten = keys.reshape(1, -1) < oldest.reshape(-1, 1)
    mask = layers.causal_mask(queries, keys, network.dtype)
    key_name, value_name = stage.states
    return Attention(
        stage.num_heads,
        *rotary(queries, stage.d_model // stage.num_heads, stage.max_period),
        mask + is_forgotten.astype(network.dtype) * layers.MASKED,
        KVCache(states[key_name], states[value_name], first, end),
    )
