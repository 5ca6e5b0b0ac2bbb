"""A PEFT LoRA adapter, merged in float32. Its tensors' names say what it changes."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bundle_spec.strict_json import read_json
from coreml_model_kit.checkpoint.config import require_file
from coreml_model_kit.checkpoint.tensors import Tensors
from coreml_model_kit.errors import CheckpointError
from mlprogram.types import Array, Shape

ADAPTER_PREFIX = "base_model.model."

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
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_PART = re.compile(r"\.(lora_A\.weight|lora_B\.weight|lora_magnitude_vector)$")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Update:
    a: Array  # [rank, in]
    b: Array  # [out, rank], already scaled
    magnitude: Array | None  # [out], with DoRA


class Adapter:
    """`shapes` has the model's tensors.

    `name_of` turns a path in upstream's model into a key of `shapes`, or into None for a part of
    the model that text never passes through.
    """

    def __init__(
        self, folder: Path, shapes: Mapping[str, Shape], name_of: Callable[[str], str | None]
    ) -> None:
        self._path = require_file(folder / "adapter_config.json")
        self._settings = _read_settings(self._path)
        self._tensors = tensors = Tensors(folder, "adapter_model")
        self._shapes = shapes
        self._updates: dict[str, _Update] = {}
        self._replacements: dict[str, str] = {}
        idle = []
        for key in tensors.shapes:
            name = name_of(_PART.sub(".weight", key.removeprefix(ADAPTER_PREFIX)))
            if name is None:
                idle.append(key)
            elif name not in shapes or name in self._updates:
                continue
            elif not _PART.search(key):  # from `modules_to_save`
                tensors.read(key, shapes[name], slice(1))
                self._replacements[name] = key
            elif len(shapes[name]) == 2 and not name.startswith(("embed_", "lm_head.")):
                self._updates[name] = self._read_update(_PART.sub("", key), shapes[name])
        if idle:
            _log.warning(
                "Skipped %d adapter tensors that the text model does not use, such as %s.",
                len(idle),
                min(idle),
            )
        tensors.skip(*idle)
        try:
            tensors.check_all_used()
        except CheckpointError as error:
            raise CheckpointError(
                f"{error} LoRA is merged into the text model's projections, "
                "and not into its embeddings or its head."
            ) from error
        if not self._updates and not self._replacements:
            raise CheckpointError(f"{folder}: this adapter changes nothing in the text model.")

    def replacement(self, name: str, rows: slice | None) -> Array | None:
        """The tensor that takes the place of the checkpoint's, if there is one."""
        key = self._replacements.get(name)
        return None if key is None else self._tensors.read(key, self._shapes[name], rows)

    def merge(self, name: str, weight: Array) -> Array:
        if (update := self._updates.get(name)) is None:
            return weight
        merged = weight + update.b @ update.a
        if update.magnitude is not None:
            merged *= (update.magnitude / np.linalg.norm(merged, axis=1))[:, None]
        return merged

    def _read_update(self, module: str, shape: Shape) -> _Update:
        read, (outputs, inputs) = self._tensors.read, shape
        rank = self._setting(module, "r", "rank_pattern")
        alpha = self._setting(module, "lora_alpha", "alpha_pattern")
        scale = alpha / (rank**0.5 if self._settings.get("use_rslora") else rank)
        is_dora = self._settings.get("use_dora")
        return _Update(
            a=read(f"{module}.lora_A.weight", (rank, inputs)),
            b=read(f"{module}.lora_B.weight", (outputs, rank)) * np.float32(scale),
            magnitude=read(f"{module}.lora_magnitude_vector", (outputs,)) if is_dora else None,
        )

    def _setting(self, module: str, key: str, by_pattern: str) -> Any:
        """As in peft, the first pattern that matches the end of a module's path decides."""
        path = module.removeprefix(ADAPTER_PREFIX)
        try:
            patterns = (self._settings.get(by_pattern) or {}).items()
            matches = (v for pattern, v in patterns if re.match(rf"(.*\.)?({pattern})$", path))
            value = next(matches, self._settings.get(key))
        except (re.error, AttributeError) as error:
            raise CheckpointError(f"{self._path}: {by_pattern} is malformed ({error}).") from error
        if not isinstance(value, int | float) or value <= 0:
            raise CheckpointError(f"{self._path}: expected a positive {key}, found {value}.")
        return value


def base_of(adapter: Path) -> str | None:
    """The checkpoint that an adapter was trained on, if it says. On any other it gives nonsense."""
    base = _read_settings(require_file(adapter / "adapter_config.json")).get(
        "base_model_name_or_path"
    )
    if not isinstance(base, str) or not base:
        return None
    if not Path(base).is_dir() and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", base):
        raise CheckpointError(
            f"{adapter}: it was trained on {base}, which is not on this machine. "
            "Name that model with --checkpoint."
        )
    return base


def _read_settings(path: Path) -> dict[str, Any]:
    settings = read_json(path)
    kind = settings.get("peft_type") if isinstance(settings, dict) else None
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
