"""A PEFT LoRA adapter, merged in float32. Its tensors' names say what it changes."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from coreml_model_kit.checkpoint.adapter_config import read_settings
from coreml_model_kit.checkpoint.config import require_file
from coreml_model_kit.checkpoint.tensors import Tensors
from coreml_model_kit.errors import CheckpointError
from mlprogram.types import Array, Shape

ADAPTER_PREFIX = "base_model.model."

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
        self._settings = read_settings(self._path)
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
