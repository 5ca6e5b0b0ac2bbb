"""What the host prepares for a call: embedding rows, RoPE rows and masks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bundle_spec import Session
from coreml_model_kit.llm_names import POSITION
from mlprogram.types import Array


@dataclass(frozen=True, kw_only=True)
class Host:
    """What an app's config tells it to do around the graphs. Each key is the name of an input."""

    embeddings: Mapping[str, str]  # a sidecar with a row for each id
    rope: Mapping[str, str]  # a sidecar with a row for each position
    windows: Mapping[str, int | None]  # of a mask: how many keys a token sees, or None for all
    mask_value: float
    vocabulary: int
    min_prefill: int  # fewer new tokens than this go one by one
    logit_cap: float | None = None

    @classmethod
    def of(cls, config: Mapping[str, Any], windows: Mapping[str, int | None]) -> "Host":
        """From a `model_config.json`."""
        return cls(
            embeddings={name: paths["values"] for name, paths in config["embeddings"].items()},
            rope=config["rope"],
            windows=windows,
            mask_value=config["mask_value"],
            vocabulary=config["vocab_size"],
            min_prefill=config["prefill"]["min_tokens"],
            logit_cap=config["final_logit_softcapping"],
        )

    def inputs(
        self, session: Session, ids: Sequence[int], start: int, length: int, context: int
    ) -> dict[str, Array]:
        """For `ids` at `start`, padded on the right to `length`.

        A pad is an ordinary token at a later position: no real token sees it, and its own row of
        each mask is never empty.
        """
        rows = np.array([*ids, *[0] * (length - len(ids))])
        positions = np.arange(start, start + length)
        inputs: dict[str, Array] = {POSITION: np.array([start], np.int32)}
        for name, path in self.embeddings.items():
            inputs[name] = session.read_rows(path, rows)[None]  # [1, length, width]
        for name, path in self.rope.items():
            inputs[name] = session.read_rows(path, positions)[None, None]  # [1, 1, length, size]
        for name, window in self.windows.items():
            inputs[name] = mask = np.full((1, 1, length, context), self.mask_value, np.float32)
            for row, end in enumerate(range(start + 1, start + 1 + length)):
                mask[0, 0, row, max(end - (window or context), 0) : end] = 0
        return inputs
