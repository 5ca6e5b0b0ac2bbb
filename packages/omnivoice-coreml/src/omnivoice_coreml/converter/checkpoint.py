"""The sizes of the model and of its codec, from their two `config.json`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coreml_model_kit.checkpoint import read_config
from coreml_model_kit.errors import CheckpointError

# Settings that would change the maths, each with transformers' default.
_SUPPORTED = {
    "llm_config.model_type": "qwen3",
    "llm_config.hidden_act": "silu",
    "llm_config.attention_bias": False,
    "llm_config.use_sliding_window": False,
    "llm_config.rope_scaling": None,
    "llm_config.rope_parameters.rope_type": "default",
}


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
        file = _File(folder, "omnivoice")
        for key, supported in _SUPPORTED.items():
            file.require(file.get(key) in (None, supported), f"{key} {supported}", key)
        theta = "llm_config.rope_theta"  # where transformers 4 kept it
        config = cls(
            num_audio_codebook=file.size("num_audio_codebook"),
            audio_vocab_size=file.size("audio_vocab_size"),
            vocab_size=file.size("llm_config.vocab_size"),
            hidden_size=file.size("llm_config.hidden_size"),
            intermediate_size=file.size("llm_config.intermediate_size"),
            num_hidden_layers=file.size("llm_config.num_hidden_layers"),
            num_attention_heads=file.size("llm_config.num_attention_heads"),
            num_key_value_heads=file.size("llm_config.num_key_value_heads"),
            head_dim=file.size("llm_config.head_dim"),
            rms_norm_eps=file.number("llm_config.rms_norm_eps"),
            rope_theta=file.number(
                theta if file.get(theta) else "llm_config.rope_parameters.rope_theta"
            ),
        )
        is_last = file.get("audio_mask_id") == config.mask_id
        file.require(is_last, f"audio_mask_id {config.mask_id}", "audio_mask_id")
        # Audio ids pass through the text table too.
        holds_audio = config.vocab_size >= config.audio_vocab_size
        file.require(holds_audio, "vocab_size >= audio_vocab_size", "llm_config.vocab_size")
        file.require(
            config.num_attention_heads % config.num_key_value_heads == 0,
            "num_key_value_heads to divide num_attention_heads",
            "llm_config.num_key_value_heads",
        )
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
        file = _File(folder, "higgs_audio_v2_tokenizer")
        key = "acoustic_model_config.upsampling_ratios"
        ratios = file.get(key)
        is_list = isinstance(ratios, list) and all(isinstance(n, int) and n > 1 for n in ratios)
        file.require(is_list and bool(ratios), f"a list of strides in {key}", key)
        matches = file.get("codebook_size") == model.mask_id
        file.require(matches, f"the model's codebook_size, {model.mask_id}", "codebook_size")
        return cls(
            sample_rate=file.size("sample_rate"),
            codebook_size=model.mask_id,
            codebook_dim=file.size("codebook_dim"),
            semantic_size=file.size("semantic_model_config.hidden_size"),
            acoustic_size=file.size("acoustic_model_config.hidden_size"),
            decoder_hidden_size=file.size("acoustic_model_config.decoder_hidden_size"),
            upsampling_ratios=tuple(ratios),
        )

    @property
    def samples_per_frame(self) -> int:
        return math.prod(self.upsampling_ratios)


class _File:
    """A `config.json`, read by dotted keys."""

    def __init__(self, folder: Path, model_type: str) -> None:
        self._path = folder / "config.json"
        self._values = read_config(folder, model_type)

    def get(self, key: str) -> Any:
        value: Any = self._values
        for part in key.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        return value

    def require(self, holds: bool, expected: str, key: str) -> None:
        if not holds:
            raise CheckpointError(f"{self._path}: expected {expected}, found {self.get(key)}.")

    def size(self, key: str) -> int:
        value = self.get(key)
        self.require(isinstance(value, int) and value > 0, f"a positive integer {key}", key)
        return value

    def number(self, key: str) -> float:
        value = self.get(key)
        self.require(isinstance(value, int | float) and value > 0, f"a positive {key}", key)
        return float(value)
