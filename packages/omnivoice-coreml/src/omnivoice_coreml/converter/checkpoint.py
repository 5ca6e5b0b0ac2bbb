"""The sizes of the model and of its codec, from their two `config.json`."""

import math
from dataclasses import dataclass
from pathlib import Path

from coreml_model_kit.checkpoint import Fields, read_config


@dataclass(frozen=True, kw_only=True)
class Config:
    num_audio_codebook: int
    audio_vocab_size: int
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int  # not hidden_size / heads
    rms_norm_eps: float
    rope_theta: float

    @classmethod
    def read(cls, folder: Path) -> "Config":
        top = Fields(read_config(folder, "omnivoice"), folder / "config.json")
        llm = top.part("llm_config")
        llm.require(
            model_type="qwen3",
            hidden_act="silu",
            attention_bias=False,
            use_sliding_window=False,
            rope_scaling=None,
        )
        # transformers 4 kept the rotary settings beside the others.
        rope = llm.part("rope_parameters") if llm.get("rope_parameters") else llm
        rope.require(rope_type="default")
        config = llm.fill(
            cls,
            num_audio_codebook=top.size("num_audio_codebook"),
            audio_vocab_size=top.size("audio_vocab_size"),
            num_key_value_heads=llm.divisor("num_key_value_heads", llm.size("num_attention_heads")),
            rope_theta=rope.number("rope_theta"),
        )
        if top.get("audio_mask_id") != config.mask_id:
            raise top.fail("audio_mask_id", config.mask_id)
        if config.vocab_size < config.audio_vocab_size:  # audio ids pass through this table too
            raise llm.fail("vocab_size", "at least audio_vocab_size")
        return config

    @property
    def mask_id(self) -> int:
        return self.audio_vocab_size - 1


@dataclass(frozen=True, kw_only=True)
class CodecConfig:
    """The nested DAC config has a sample rate and codebooks too, but they are not the codec's."""

    sample_rate: int
    codebook_size: int
    codebook_dim: int
    semantic_size: int
    acoustic_size: int
    decoder_hidden_size: int
    upsampling_ratios: tuple[int, ...]

    @classmethod
    def read(cls, folder: Path, model: Config) -> "CodecConfig":
        top = Fields(read_config(folder, "higgs_audio_v2_tokenizer"), folder / "config.json")
        acoustic = top.part("acoustic_model_config")
        ratios = acoustic.part("upsampling_ratios", list).values
        if not ratios or not all(isinstance(stride, int) and stride > 1 for stride in ratios):
            raise acoustic.fail("upsampling_ratios", "strides of 2 or more")
        if top.get("codebook_size") != model.mask_id:
            raise top.fail("codebook_size", f"the model's {model.mask_id}")
        return top.fill(
            cls,
            semantic_size=top.part("semantic_model_config").size("hidden_size"),
            acoustic_size=acoustic.size("hidden_size"),
            decoder_hidden_size=acoustic.size("decoder_hidden_size"),
            upsampling_ratios=tuple(ratios),
        )

    @property
    def samples_per_frame(self) -> int:
        return math.prod(self.upsampling_ratios)
