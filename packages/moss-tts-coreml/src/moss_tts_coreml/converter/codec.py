"""The codec's two graphs: transformer stages with sliding windows, called a frame at a time."""

from collections.abc import Iterable, Mapping

import numpy as np

from coreml_model_kit.converter import (
    Function,
    Input,
    KVCache,
    State,
    Tensor,
    concat,
    layers,
    op,
    scope,
)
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
from moss_tts_coreml.contract import AUDIO, CODES, FRAME
from moss_tts_coreml.converter.network import Attention, Network, rotary


def codec_encoder(config: CodecConfig, weights: Weights) -> Function:
    """One frame of audio to its codes, all in fp32.

    Each code is chosen from what the earlier ones left over, so one slip changes the rest: an fp16
    encoder lost a third of its codes (https://github.com/FluidInference/mobius/pull/92).
    """
    network = Network(_fold_weight_norm(config, weights), "fp32")

    def forward(inputs: Mapping[str, Tensor], states: Mapping[str, State]) -> dict[str, Tensor]:
        x = inputs[AUDIO].transpose(0, 2, 1).reshape(1, -1, 1)  # left, right, left, ...
        for module in config.encoder:
            if isinstance(module, Patch):
                x = _merge(x, module.size)
            else:
                x = _run_stage(network, module, x, inputs[FRAME], states)
        return {CODES: _quantize(network, config.num_quantizers, x.reshape(1, -1))}

    return Function(
        inputs={
            AUDIO: Input("fp32", (1, config.channels, config.samples_per_frame)),
            FRAME: Input("int32", (1,)),
        },
        states=_stage_states(config.encoder),
        forward=forward,
    )


def _merge(x: Tensor, size: int) -> Tensor:
    """[1, T * size, C] -> [1, T, C * size]. The channel is the slower index."""
    channels = x.shape[-1]
    return x.reshape(-1, size, channels).transpose(0, 2, 1).reshape(1, -1, channels * size)


def _quantize(network: Network, codebooks: int, latent: Tensor) -> Tensor:
    """[1, width] -> int32 [1, 1, codebooks]."""
    residual, codes = network.linear("quantizer.input_proj", latent), []
    for c in range(codebooks):
        name = f"quantizer.quantizers.{c}"
        codebook = network.weights[f"{name}.codebook.weight"]
        with scope(f"quantizers.{c}"):
            # The highest cosine. The query's own length cannot change which entry that is.
            scores = layers.linear(
                network.linear(f"{name}.in_proj", residual), _unit_rows(codebook)
            )
            codes.append(op("reduce_argmax", x=scores, axis=-1, keep_dims=False))
            entry = layers.embedding(codebook, codes[-1])
            residual = residual - network.linear(f"{name}.out_proj", entry)
    return concat(codes, 0).reshape(1, 1, codebooks)


def codec_decoder(config: CodecConfig, weights: Weights) -> Function:
    """One frame's codes to its audio."""
    network = Network(_fold_weight_norm(config, weights), "fp16")

    def forward(inputs: Mapping[str, Tensor], states: Mapping[str, State]) -> dict[str, Tensor]:
        with scope("quantizer"):
            x = _dequantize(network, config, inputs[CODES])
        for module in config.decoder:
            if isinstance(module, Patch):
                x = _split(x, module.size)
            else:
                x = _run_stage(network, module, x, inputs[FRAME], states)
        return {AUDIO: x.reshape(1, -1, config.channels).transpose(0, 2, 1).astype("fp32")}

    return Function(
        inputs={CODES: Input("int32", (1, 1, config.num_quantizers)), FRAME: Input("int32", (1,))},
        states=_stage_states(config.decoder),
        forward=forward,
    )


def _split(x: Tensor, size: int) -> Tensor:
    """[1, T, C * size] -> [1, T * size, C]."""
    channels = x.shape[-1] // size
    return x.reshape(-1, channels, size).transpose(0, 2, 1).reshape(1, -1, channels)


def _dequantize(network: Network, config: CodecConfig, codes: Tensor) -> Tensor:
    """[1, 1, codebooks] -> [1, 1, width]. The codebooks' projections add up in one product."""
    count = config.num_quantizers
    codebooks, matrices, biases = (
        [network.weights[f"quantizer.quantizers.{c}.{part}"] for c in range(count)]
        for part in ("codebook.weight", "out_proj.weight", "out_proj.bias")
    )
    table = network.stored(np.concatenate(codebooks), "the codebooks")
    matrix = network.stored(np.concatenate(matrices, axis=1), "the codebooks' out_proj")
    entries = layers.embedding(table, codes + np.arange(count) * config.codebook_size)
    total = layers.linear(entries.reshape(1, 1, -1), matrix, np.sum(biases, axis=0))
    return network.linear("quantizer.output_proj", total)


def _fold_weight_norm(config: CodecConfig, weights: Weights) -> dict[str, Array]:
    """The weights, with a plain matrix for each of the quantizer's projections."""
    folded = dict(weights)
    for name in config.projections():
        gain, direction = (weights[f"{name}.{part}"][..., 0] for part in (GAIN, DIRECTION))
        folded[f"{name}.weight"] = gain * _unit_rows(direction)
    return folded


def _unit_rows(matrix: Array) -> Array:
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True).clip(1e-12)


def _stage_states(modules: Iterable[Patch | Stage]) -> dict[str, Shape]:
    return {
        name: (each.num_layers, 1, each.num_heads, each.slots, each.d_model // each.num_heads)
        for each in modules
        if isinstance(each, Stage)
        for name in each.states
    }


def _run_stage(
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
    is_outside_window = keys.reshape(1, -1) < oldest.reshape(-1, 1)
    mask = layers.causal_mask(queries, keys, network.dtype)
    key_name, value_name = stage.states
    return Attention(
        stage.num_heads,
        *rotary(queries, stage.d_model // stage.num_heads, stage.max_period),
        mask + is_outside_window.astype(network.dtype) * layers.MASKED,
        KVCache(states[key_name], states[value_name], first, end),
    )
