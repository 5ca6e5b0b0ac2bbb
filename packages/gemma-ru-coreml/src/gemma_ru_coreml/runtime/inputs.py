"""What the CPU prepares for a call: embedding rows, RoPE rows and masks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bundle_spec import Session
from gemma_ru_coreml.contract import FULL, POSITION, SLIDING
from mlprogram.types import Array


class Inputs:
    """The tables are memory-mapped, so only the rows that are used are ever read."""

    def __init__(self, session: Session, config: dict[str, Any]) -> None:
        self._tables = {
            tensor: {part: session.sidecar(path) for part, path in paths.items()}
            for tensor, paths in config["embeddings"].items()
        }
        self._rope = {tensor: session.sidecar(path) for tensor, path in config["rope"].items()}
        self._keys = np.arange(config["context_length"])
        self._window = config["sliding_window"]
        self._masked = np.float32(config["mask_value"])

    def for_block(self, ids: Sequence[int], start: int, length: int) -> dict[str, Array]:
        """For `ids` at `start`, padded on the right to `length`.

        A pad is an ordinary token at a later position: no real token sees it, and its own row of
        each mask is never empty.
        """
        rows = np.pad(ids, (0, length - len(ids)))
        inputs: dict[str, Array] = {POSITION: np.array([start], np.int32)}
        for tensor, table in self._tables.items():
            values = np.asarray(table["values"][rows], np.float32)
            if "scales" in table:
                values *= table["scales"][rows, None]
            inputs[tensor] = values[None]
        for tensor, angles in self._rope.items():
            inputs[tensor] = np.array(angles[None, None, start : start + length], np.float32)
        age = (self._keys[start : start + length, None] - self._keys)[None, None]
        inputs[FULL.mask] = self._masked * (age < 0)
        inputs[SLIDING.mask] = self._masked * ((age < 0) | (age >= self._window))
        return inputs
