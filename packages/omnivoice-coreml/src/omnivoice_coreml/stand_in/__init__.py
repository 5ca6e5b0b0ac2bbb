"""A random checkpoint in upstream's file layout. It makes noise of the right length, not speech."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bundle_spec.strict_json import format_json
from mlprogram.types import Array, Shape
from omnivoice_coreml import contract
from omnivoice_coreml.stand_in.shapes import codec_shapes, model_shapes

_CODEBOOKS, _CODES = 8, 1024
_STRIDES = [8, 5, 4, 2, 3]
# The last two join a tag to its neighbours, as the real tokenizer does unless it is cut there.
_MERGES = "Ġ t,h e,i n,e r,o n,r e,Ġ a,e n,Ġt he,Ġ s,a t,Ġ w,o r,N on,Non e,Ġ [,] ."
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """What sets the stand-in apart from the real model, under the keys of upstream's configs."""

    llm: dict[str, Any]
    dac: dict[str, Any]
    hubert: dict[str, Any]
    codebook_dim: int

    @property
    def config(self) -> dict[str, Any]:
        rope = {"rope_theta": 1_000_000, "rope_type": "default"}
        llm = {"model_type": "qwen3", "rms_norm_eps": 1e-6, "rope_parameters": rope}
        return {
            "model_type": "omnivoice",
            "num_audio_codebook": _CODEBOOKS,
            "audio_vocab_size": _CODES + 1,
            "audio_mask_id": _CODES,
            "llm_config": llm | self.llm,
        }

    @property
    def codec_config(self) -> dict[str, Any]:
        dac = {"model_type": "dac", "downsampling_ratios": _STRIDES, "upsampling_ratios": _STRIDES}
        return {
            "model_type": "higgs_audio_v2_tokenizer",
            "sample_rate": 24_000,
            "target_bandwidths": [0.5, 1, 1.5, 2],
            "codebook_size": _CODES,
            "codebook_dim": self.codebook_dim,
            "acoustic_model_config": dac | self.dac,
            "semantic_model_config": {"model_type": "hubert", "mask_time_prob": 0.0} | self.hubert,
        }


TOY = Sizes(
    llm={
        "vocab_size": 1088,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
    },
    dac={"hidden_size": 12, "encoder_hidden_size": 2, "decoder_hidden_size": 64},
    hubert={
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "conv_dim": [8] * 7,
        "num_conv_pos_embeddings": 16,
        "num_conv_pos_embedding_groups": 2,
    },
    codebook_dim=8,
)


def write_checkpoint(folder: Path, sizes: Sizes = TOY) -> None:
    from coreml_model_kit.checkpoint import write_random_safetensors

    codec = folder / contract.CODEC_FOLDER
    codec.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(format_json(sizes.config))
    (codec / "config.json").write_text(format_json(sizes.codec_config))
    _write_tokenizer(folder)

    offsets = {"codebook_layer_offsets": np.arange(_CODEBOOKS, dtype=np.int64) * (_CODES + 1)}
    shapes = model_shapes(sizes.config)
    write_random_safetensors(folder / "model.safetensors", shapes, spread=_spread, given=offsets)
    shapes = codec_shapes(sizes.codec_config, _CODEBOOKS)
    random = np.random.default_rng(0)
    alphas = {n: _alphas(shapes.pop(n), random) for n in list(shapes) if n.endswith(".alpha")}
    write_random_safetensors(codec / "model.safetensors", shapes, spread=_spread, given=alphas)


def _spread(name: str, shape: Shape) -> tuple[float, float]:
    from coreml_model_kit.checkpoint import default_spread

    mean, deviation = default_spread(name, shape)
    if name.startswith("acoustic_decoder"):  # at full gain, Snake would amplify each rounding
        if name.endswith("conv_t1.weight"):  # an output sample has two taps on each input channel
            return 0.0, (2 * shape[0]) ** -0.5
        return mean, deviation / (8 if name.endswith("bias") else 2)
    return mean, deviation


def _alphas(shape: Shape, random: np.random.Generator) -> Array:
    """Of either sign, and with one as near to zero as the real ones come."""
    alphas = random.uniform(0.3, 1.5, shape) * random.choice([-1, 1], shape)
    alphas[0, 0] = np.copysign(4e-7, alphas[0, 0])
    return alphas.astype(np.float32)


def _write_tokenizer(folder: Path) -> None:
    """Qwen2's byte-level pipeline, with a few merges."""
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

    merges = [tuple(pair.split()) for pair in _MERGES.split(",")]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, merges))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", *contract.SPECIAL_TOKENS])
    tokenizer.save(str(folder / contract.TOKENIZER))
    (folder / "tokenizer_config.json").write_text(
        format_json({"tokenizer_class": "Qwen2Tokenizer"})
    )
