"""Upstream's two configs, with the keys that matter, at a toy's size or at the real one."""

from dataclasses import dataclass
from typing import Any

from moss_tts_coreml.architecture import CODEC_TYPE, SPEECH_TYPE
from moss_tts_coreml.contract import Token

_CODEBOOKS, _CODEBOOK_SIZE = 16, 1024


@dataclass(frozen=True, kw_only=True)
class Scale:
    """The tuples have a value for each encoder stage. The decoder mirrors them.

    `persistence` is what a bias adds to the logit of "continue". It sets how long the noise lasts.
    """

    width: int
    heads: int
    layers: int
    vocab_size: int
    codec_width: int
    codec_heads: int
    codec_layers: tuple[int, ...]
    windows_s: tuple[float, ...]
    latent: int
    rvq_dim: int
    persistence: float


TOY = Scale(
    width=48,
    heads=3,
    layers=2,
    vocab_size=512,
    codec_width=32,
    codec_heads=2,
    codec_layers=(1, 1, 1, 1),
    windows_s=(0.16, 0.24, 0.32, 0.4),
    latent=48,
    rvq_dim=20,
    persistence=1.0,
)
REAL = Scale(
    width=768,
    heads=12,
    layers=12,
    vocab_size=16384,
    codec_width=256,
    codec_heads=4,
    codec_layers=(4, 2, 2, 4),
    windows_s=(4.0, 6.0, 8.0, 10.0),
    latent=768,
    rvq_dim=512,
    persistence=2.5,
)


def speech_config(scale: Scale) -> dict[str, Any]:
    return {
        "model_type": SPEECH_TYPE,
        "gpt2_config": {
            "n_embd": scale.width,
            "n_head": scale.heads,
            "n_inner": 4 * scale.width,
            "n_layer": scale.layers,
            "n_positions": 32768,
            "vocab_size": scale.vocab_size,
            "layer_norm_epsilon": 1e-5,
            "activation_function": "gelu_new",
            "position_embedding_type": "rope",
            "rope_base": 10000.0,
        },
        "local_transformer_layers": 1,
        "n_vq": _CODEBOOKS,
        "audio_codebook_sizes": [_CODEBOOK_SIZE] * _CODEBOOKS,
        "audio_pad_token_id": _CODEBOOK_SIZE,
        **{f"{token.name.lower()}_token_id": token.value for token in Token},
    }


def codec_config(scale: Scale) -> dict[str, Any]:
    patches = (240, 2, 2, 2, 4)
    inputs = (patches[0], scale.latent, scale.latent, scale.latent)
    encoder: list[dict[str, Any]] = []
    for index, patch in enumerate(patches):
        encoder.append({"module_type": "PatchedPretransform", "patch_size": patch})
        if index < len(inputs):
            encoder.append(_stage(scale, index, inputs[index], scale.latent // patches[index + 1]))
    swapped = {"input_dimension": "output_dimension", "output_dimension": "input_dimension"}
    return {
        "model_type": CODEC_TYPE,
        "sampling_rate": 48000,
        "downsample_rate": 3840,
        "number_channels": 2,
        "enable_channel_interleave": True,
        "code_dim": scale.latent,
        "encoder_kwargs": encoder,
        "decoder_kwargs": [{swapped.get(k, k): v for k, v in m.items()} for m in encoder[::-1]],
        "quantizer_type": "rlfq",
        "quantizer_kwargs": {
            "input_dim": scale.latent,
            "output_dim": scale.latent,
            "rvq_dim": scale.rvq_dim,
            "num_quantizers": _CODEBOOKS,
            "codebook_size": _CODEBOOK_SIZE,
            "codebook_dim": 8,
        },
    }


def _stage(scale: Scale, index: int, inputs: int, outputs: int) -> dict[str, Any]:
    return {
        "module_type": "Transformer",
        "input_dimension": inputs,
        "output_dimension": outputs,
        "d_model": scale.codec_width,
        "num_heads": scale.codec_heads,
        "num_layers": scale.codec_layers[index],
        "dim_feedforward": 4 * scale.codec_width,
        "context_duration": scale.windows_s[index],
        "causal": True,
        "conv_layout": True,
        "gating": "none",
        "layer_scale": 0.01,
        "max_period": 10000,
        "norm": "layer_norm",
        "positional_embedding": "rope",
    }
