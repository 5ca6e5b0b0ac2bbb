"""How each `model_type` differs from Llama. A new family is one more entry."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Settings = Mapping[str, Any]

RARE_SETTINGS = ("query_pre_attn_scalar", "final_logit_softcapping", "rope_local_base_freq")

_NO_BIASES = {"attention_bias": False, "mlp_bias": False}
_QWEN = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_QWEN |= {"max_position_embeddings": 32768, "num_key_value_heads": 32}


@dataclass(frozen=True, kw_only=True)
class Family:
    """`defaults` are those of upstream's config class, and `fixed` what its model never reads."""

    defaults: Settings = field(default_factory=dict)
    fixed: Settings = field(default_factory=dict)
    biased: tuple[str, ...] = ()  # projections that have a bias whatever the config says
    has_qk_norm: bool = False
    is_sliding: Callable[[Settings, int], object] = lambda settings, layer: False
    has_rope: Callable[[Settings, int], bool] = lambda settings, layer: True
    has_post_norms: bool = False  # a norm follows each block too
    gain_offset: float = 0  # what a norm adds to its stored gain
    scales_embeddings: bool = False  # by the root of their width
    activation: str = "silu"
    activation_key: str = "hidden_act"
    extra_tokens: int = 0  # that its tokenizer has beyond its tables, such as one for an image
    reads: tuple[str, ...] = ()  # those of `RARE_SETTINGS` that its model reads


def _qwen_slides(settings: Settings, layer: int) -> bool:
    return settings["use_sliding_window"] and layer >= settings["max_window_layers"]


def _smollm3_turns(settings: Settings, layer: int) -> bool:
    """Despite its name, `no_rope_layers` has a 1 for each layer that does use RoPE."""
    listed = settings.get("no_rope_layers")
    return bool(listed[layer] if listed else (layer + 1) % settings["no_rope_layer_interval"])


FAMILIES = {
    "llama": Family(defaults={"max_position_embeddings": 2048}, fixed={"layer_types": None}),
    "mistral": Family(
        defaults={"sliding_window": 4096, "num_key_value_heads": 8},
        fixed=_NO_BIASES,
        is_sliding=lambda settings, layer: True,
    ),
    "qwen2": Family(
        defaults=_QWEN,
        fixed=_NO_BIASES,
        biased=("q_proj", "k_proj", "v_proj"),
        is_sliding=_qwen_slides,
    ),
    "qwen3": Family(
        defaults=_QWEN | {"head_dim": 128},
        fixed={"mlp_bias": False},
        has_qk_norm=True,
        is_sliding=_qwen_slides,
    ),
    "smollm3": Family(
        defaults={"rope_theta": 2e6, "tie_word_embeddings": True, "no_rope_layer_interval": 4}
        | {"max_position_embeddings": 32768, "num_key_value_heads": 4},
        is_sliding=lambda s, layer: s.get("use_sliding_window") and not _smollm3_turns(s, layer),
        has_rope=_smollm3_turns,
    ),
    "gemma3_text": Family(
        defaults={"rope_theta": 1e6, "rope_local_base_freq": 1e4, "tie_word_embeddings": True}
        | {"sliding_window": 4096, "sliding_window_pattern": 6, "query_pre_attn_scalar": 256}
        | {"vocab_size": 262_208, "num_attention_heads": 8, "num_key_value_heads": 4}
        | {"head_dim": 256},
        fixed={"mlp_bias": False},
        has_qk_norm=True,
        is_sliding=lambda settings, layer: (layer + 1) % settings["sliding_window_pattern"] != 0,
        has_post_norms=True,
        gain_offset=1,
        scales_embeddings=True,
        activation="gelu_pytorch_tanh",
        activation_key="hidden_activation",
        extra_tokens=1,
        reads=RARE_SETTINGS,
    ),
}
