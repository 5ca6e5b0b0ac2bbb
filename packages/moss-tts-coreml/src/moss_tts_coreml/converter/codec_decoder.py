"""CodecDecoder: one frame's codes to its audio."""

from collections.abc import Mapping

import numpy as np

from coreml_model_kit.converter import Function, Input, State, Tensor, layers, scope
from moss_tts_coreml.architecture import CodecConfig, Patch
from moss_tts_coreml.checkpoint import Weights
from moss_tts_coreml.contract import AUDIO, CODES, FRAME
from moss_tts_coreml.converter.codec import fold_weight_norm, run_stage, stage_states
from moss_tts_coreml.converter.network import Network


def codec_decoder(config: CodecConfig, weights: Weights) -> Function:
    network = Network(fold_weight_norm(config, weights), "fp16")

    def forward(inputs: Mapping[str, Tensor], states: Mapping[str, State]) -> dict[str, Tensor]:
        with scope("quantizer"):
            x = _dequantize(network, config, inputs[CODES])
        for module in config.decoder:
            if isinstance(module, Patch):
                x = _split(x, module.size)
            else:
                x = run_stage(network, module, x, inputs[FRAME], states)
        return {AUDIO: x.reshape(1, -1, config.channels).transpose(0, 2, 1).astype("fp32")}

    return Function(
        inputs={CODES: Input("int32", (1, 1, config.num_quantizers)), FRAME: Input("int32", (1,))},
        states=stage_states(config.decoder),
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
