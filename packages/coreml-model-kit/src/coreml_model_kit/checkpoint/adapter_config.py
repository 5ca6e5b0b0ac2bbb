"""What a PEFT adapter says of itself. It reads no tensor, so it needs no `build` extra."""

import re
from pathlib import Path
from typing import Any

from bundle_spec.spec import HUB_MODEL
from bundle_spec.strict_json import read_json
from coreml_model_kit.checkpoint.config import require_file
from coreml_model_kit.errors import CheckpointError

ADAPTER_FILES = (
    "adapter_config.json",
    "adapter_model.safetensors",
    # What a trainer saves beside them.
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.j*",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)

# Variants whose update is not scale x B x A, or that change the base weights in another way.
_REFUSED = (
    "alora_invocation_tokens",
    "arrow_config",
    "ensure_weight_tying",
    "fan_in_fan_out",
    "kasa_config",
    "layer_replication",
    "loftq_config",
    "lora_bias",
    "monteclora_config",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
)
_MLX_KEYS = {"fine_tune_type", "lora_parameters", "lora_layers"}
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def base_of(adapter: Path) -> str | None:
    """The checkpoint that an adapter was trained on, if it says. On any other it gives nonsense."""
    base = read_settings(require_file(adapter / "adapter_config.json")).get(
        "base_model_name_or_path"
    )
    if not isinstance(base, str) or not base:
        return None
    if not Path(base).is_dir() and not re.fullmatch(HUB_MODEL, base):
        raise CheckpointError(
            f"{adapter}: it was trained on {base}, which is not on this machine. "
            "Name that model with --checkpoint."
        )
    return base


def read_settings(path: Path) -> dict[str, Any]:
    settings = read_json(path)
    kind = settings.get("peft_type") if isinstance(settings, dict) else None
    if kind is None and isinstance(settings, dict) and settings.keys() & _MLX_KEYS:
        raise CheckpointError(
            f"{path.parent}: this adapter is mlx-lm's, and only PEFT's are merged. Fuse it with "
            "`mlx_lm.fuse --model BASE --adapter-path ADAPTER --save-path fused --dequantize`, "
            "and pass the result as --checkpoint."
        )
    if kind != "LORA":
        raise CheckpointError(f"{path}: expected peft_type LORA, found {kind}.")
    refused = [key for key in _REFUSED if settings.get(key)]
    if settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
        refused.append("init_lora_weights")  # PiSSA and its like train against altered weights
    if refused:
        raise CheckpointError(
            f"{path}: {refused[0]} = {settings[refused[0]]} is not supported; plain LoRA, rsLoRA "
            "and DoRA are. Merge it with peft, and pass the result as --checkpoint."
        )
    return settings
