"""CodecEncoder: one frame of audio to its codes.

All in fp32. Each code is chosen from what the earlier ones left over, so one slip changes the rest:
an fp16 encoder lost a third of its codes (https://github.com/FluidInference/mobius/pull/92).
"""

from collections.abc import Mapping

from coreml_model_kit.converter import Function, Input, State, Tensor, concat, layers, op, scope
from moss_tts_coreml.architecture import CodecConfig, Patch
from moss_tts_coreml.checkpoint import Weights
from moss_tts_coreml.contract import AUDIO, CODES, FRAME
from moss_tts_coreml.converter.codec import fold_weight_norm, run_stage, stage_states, unit_rows
from moss_tts_coreml.converter.network import Network


def codec_encoder(config: CodecConfig, weights: Weights) -> Function:
    network = Network(fold_weight_norm(config, weights), "fp32")

    def forward(inputs: Mapping[str, Tensor], states: Mapping[str, State]) -> dict[str, Tensor]:
        x = inputs[AUDIO].transpose(0, 2, 1).reshape(1, -1, 1)  # left, right, left, ...
        for module in config.encoder:
            if isinstance(module, Patch):
                x = _merge(x, module.size)
            else:
                x = run_stage(network, module, x, inputs[FRAME], states)
        return {CODES: _quantize(network, config.num_quantizers, x.reshape(1, -1))}

    return Function(
        inputs={
            AUDIO: Input("fp32", (1, config.channels, config.samples_per_frame)),
            FRAME: Input("int32", (1,)),
        },
        states=stage_states(config.encoder),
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
            scores = layers.linear(network.linear(f"{name}.in_proj", residual), unit_rows(codebook))
            codes.append(op("reduce_argmax", x=scores, axis=-1, keep_dims=False))
            entry = layers.embedding(codebook, codes[-1])
            residual = residual - network.linear(f"{name}.out_proj", entry)
    return concat(codes, 0).reshape(1, 1, codebooks)
