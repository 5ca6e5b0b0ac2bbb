"""Both checkpoints' weights in fp32, as stored. No code of upstream's is run. Needs `build`."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from coreml_model_kit.checkpoint import Tensors, read_config
from coreml_model_kit.errors import CheckpointError
from coreml_model_kit.jobs import require_extra
from mlprogram.types import Array
from moss_tts_coreml.architecture import (
    CODEC_TYPE,
    DIRECTION,
    GAIN,
    SPEECH_TYPE,
    CodecConfig,
    SpeechConfig,
)
from moss_tts_coreml.contract import NAME

Weights = Mapping[str, Array]

# Upstream's loader takes these spellings too.
_OLDER_ENDINGS = {
    "self_attn.in_proj.weight": ("self_attn.in_projs.0.weight", "self_attn.in_proj_weight"),
    "self_attn.out_proj.weight": ("self_attn.out_projs.0.weight",),
    "ffn.0.weight": ("linear1.weight",),
    "ffn.2.weight": ("linear2.weight",),
    GAIN: ("weight_g",),
    DIRECTION: ("weight_v",),
}


def read_configs(speech_folder: Path, codec_folder: Path) -> tuple[SpeechConfig, CodecConfig]:
    speech = SpeechConfig.parse(
        read_config(speech_folder, SPEECH_TYPE), speech_folder / "config.json"
    )
    codec = CodecConfig.parse(read_config(codec_folder, CODEC_TYPE), codec_folder / "config.json")
    if (codec.num_quantizers, codec.codebook_size) != (speech.n_vq, speech.codebook_size):
        raise CheckpointError(
            f"{codec_folder}: expected {speech.n_vq} codebooks of {speech.codebook_size}, as in "
            f"the speech model; found {codec.num_quantizers} of {codec.codebook_size}."
        )
    return speech, codec


def read_speech_weights(folder: Path, config: SpeechConfig) -> Weights:
    if not any(folder.glob("model*.safetensors")):
        require_extra(NAME, "build", "torch")  # upstream's file is a torch pickle
    tensors = Tensors(folder)
    weights = {name: tensors.read(name, shape) for name, shape in config.tensor_shapes().items()}
    for head, table in config.tied_heads.items():
        tied = weights[table]
        if head in tensors and not np.array_equal(tensors.read(head, tied.shape), tied):
            raise CheckpointError(f"{folder}: expected {head} to equal {table}.")
    tensors.skip("local_transformer.wte.weight")  # upstream does not use it either
    tensors.check_all_used()
    return weights


def read_codec_weights(folder: Path, config: CodecConfig) -> Weights:
    tensors = Tensors(folder)
    weights = {
        name: tensors.read(_as_spelled(name, tensors), shape)
        for name, shape in config.tensor_shapes().items()
    }
    tensors.check_all_used()
    return weights


def _as_spelled(name: str, tensors: Tensors) -> str:
    older = (
        name.removesuffix(ending) + other
        for ending, others in _OLDER_ENDINGS.items()
        if name.endswith(ending)
        for other in others
    )
    return next((each for each in (name, *older) if each in tensors), name)
