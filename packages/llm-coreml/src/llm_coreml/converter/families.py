"""How each `model_type` differs from Llama. A new family is one more entry.

Gemma 4 differs too much, and has its own architecture.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from coreml_model_kit.checkpoint import Fields
from coreml_model_kit.llm_names import FULL

Settings = Mapping[str, Any]

_GEMMA_SETTINGS = ("query_pre_attn_scalar", "final_logit_softcapping", "rope_local_base_freq")
_GRANITE_SETTINGS = (
    "embedding_multiplier",
    "attention_multiplier",
    "residual_multiplier",
    "logits_scaling",
)
RARE_SETTINGS = (*_GEMMA_SETTINGS, *_GRANITE_SETTINGS)

WITH_TOWERS = {"gemma3": "gemma3_text", "mistral3": "mistral"}
"""The types that hold a text model under `text_config`, with its type if that names none."""

_NO_BIASES = {"attention_bias": False, "mlp_bias": False}
_QWEN = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_QWEN |= {"max_position_embeddings": 32768, "num_key_value_heads": 32}
_GRANITE = {"max_position_embeddings": 2048, "attention_multiplier": 1}
_MINISTRAL_ROPE = {
    "type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "attention_factor": 1,
    "original_max_position_embeddings": 16384,
    "llama_4_scaling_beta": 0.1,
}


@dataclass(frozen=True, kw_only=True)
class Family:
    """`defaults` are those of upstream's config class, and `fixed` what its model never reads."""

    defaults: Settings = field(default_factory=dict)
    fixed: Settings = field(default_factory=dict)
    translate: Callable[[Fields], Settings] = lambda fields: {}  # its own settings, as Llama's
    # Its own names for Llama's modules. Several in one are that matrix's rows, in order.
    stored_as: Mapping[str, str] = field(default_factory=dict)
    biased: tuple[str, ...] = ()  # projections that have a bias whatever the config says
    has_qk_norm: bool = False
    is_sliding: Callable[[Settings, int], object] = lambda settings, layer: False
    has_rope: Callable[[Settings, int], bool] = lambda settings, layer: True
    has_partial_rope: bool = False  # `partial_rotary_factor` says how much of a head turns
    rope_aliases: Mapping[str, str] = field(default_factory=dict)  # for `rope_type`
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


def _dense_granite(fields: Fields) -> Settings:
    """Granite 4 has one type for all. Only those with neither experts nor Mamba layers fit."""
    types = fields.get("layer_types") or ["mamba"]
    if not {"attention", FULL.layer_type}.issuperset(types):
        raise fields.fail("layer_types", "attention in every layer, as in a Granite with no -h-")
    fields.require(num_local_experts=0)
    return {"intermediate_size": fields.size("shared_intermediate_size"), "layer_types": None}


def _lfm2(fields: Fields) -> Settings:
    get = fields.get
    inner = fields.size("block_ff_dim" if get("block_ff_dim") else "intermediate_size")
    if get("block_auto_adjust_ff_dim"):
        inner = 2 * inner // 3
        if multiplier := get("block_ffn_dim_multiplier"):
            step = fields.size("block_multiple_of")
            inner = step * math.ceil(int(multiplier * inner) / step)
    layers = range(fields.size("num_hidden_layers"))
    attending = layers if get("full_attn_idxs") is None else get("full_attn_idxs")
    types = [FULL.layer_type if layer in attending else "conv" for layer in layers]
    return {
        "intermediate_size": inner,
        "rms_norm_eps": fields.number("norm_eps"),
        "tie_word_embeddings": get("tie_embedding", get("tie_word_embeddings")),
        "layer_types": get("layer_types") or types,
    }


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
        reads=_GEMMA_SETTINGS,
    ),
    "ministral3": Family(
        defaults={"head_dim": 128, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}
        | {"max_position_embeddings": 262_144, "rope_parameters": _MINISTRAL_ROPE},
        fixed=_NO_BIASES | {"layer_types": None},
        is_sliding=lambda settings, layer: True,
    ),
    "phi3": Family(
        defaults={"max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
        | {"rms_norm_eps": 1e-5},
        fixed=_NO_BIASES | {"layer_types": None},
        is_sliding=lambda settings, layer: True,
        has_partial_rope=True,
        rope_aliases={"su": "longrope", "yarn": "longrope"},
        stored_as={f"self_attn.{part}_proj": "self_attn.qkv_proj" for part in "qkv"}
        | dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), "mlp.gate_up_proj"),
    ),
    "granite": Family(defaults=_GRANITE, fixed={"layer_types": None}, reads=_GRANITE_SETTINGS),
    "granitemoehybrid": Family(
        defaults=_GRANITE | {"num_local_experts": 8, "shared_intermediate_size": 1024},
        fixed={"mlp_bias": False},
        translate=_dense_granite,
        has_rope=lambda settings, layer: settings.get("position_embedding_type") == "rope",
        reads=_GRANITE_SETTINGS,
        stored_as=dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), "shared_mlp.input_linear")
        | {"mlp.down_proj": "shared_mlp.output_linear"},
    ),
    "lfm2": Family(
        defaults={"rope_theta": 1e6, "norm_eps": 1e-5, "tie_word_embeddings": True}
        | {"max_position_embeddings": 128_000, "num_key_value_heads": 8, "conv_L_cache": 3}
        | {"intermediate_size": 12288, "block_auto_adjust_ff_dim": True}
        | {"block_ffn_dim_multiplier": 1, "block_multiple_of": 256},
        fixed=_NO_BIASES | {"hidden_act": "silu"},
        translate=_lfm2,
        has_qk_norm=True,
        stored_as={f"conv.{part}_proj": "conv.in_proj" for part in "bcx"}
        | {f"self_attn.{part}_norm": f"self_attn.{part}_layernorm" for part in "qk"}
        | {"self_attn.o_proj": "self_attn.out_proj", "mlp.down_proj": "feed_forward.w2"}
        | {"mlp.gate_proj": "feed_forward.w1", "mlp.up_proj": "feed_forward.w3"}
        | {"input_layernorm": "operator_norm", "post_attention_layernorm": "ffn_norm"}
        | {"norm": "embedding_norm"},
    ),
}
