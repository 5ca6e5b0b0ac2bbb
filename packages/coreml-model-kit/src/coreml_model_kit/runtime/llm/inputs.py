"""What the host prepares for a call: embedding rows, RoPE rows and masks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bundle_spec import Session
from coreml_model_kit.llm_names import HIDDEN_OUT, LOGITS, POSITION, TOKEN_EMBEDDING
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
    hidden_out: str = HIDDEN_OUT  # a chunk's output
    logits: Sequence[str] = (LOGITS,)  # the head's outputs, in order
    has_one_state: bool = False  # for all of the chunks
    prefills_whole_prompts: bool = False  # the app does, and then repeats the last token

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

    def embedding(self, session: Session, id: int) -> Array:
        return session.read_rows(self.embeddings[TOKEN_EMBEDDING], np.array([id]))

    def inputs(
        self,
        session: Session,
        ids: Sequence[int],
        start: int,
        length: int,
        context: int,
        parents: Sequence[int] = (),
    ) -> dict[str, Array]:
        """For `ids` in the cache's rows from `start` on, padded on the right to `length`.

        Each follows the one before it, unless `parents` gives the earlier row that it follows, or
        -1 for none. A pad is an ordinary token after the last: no real token sees it, and its own
        row of each mask is never empty.
        """
        rows = np.array([*ids, *[0] * (length - len(ids))])
        positions, is_ancestor = start + depths_of(parents, length), np.eye(length, dtype=bool)
        for row, parent in enumerate(_padded(parents, length)):
            if parent >= 0:
                is_ancestor[row] |= is_ancestor[parent]
        inputs: dict[str, Array] = {POSITION: np.array([start], np.int32)}
        for name, path in self.embeddings.items():
            inputs[name] = session.read_rows(path, rows)[None]  # [1, length, width]
        for name, path in self.rope.items():
            inputs[name] = session.read_rows(path, positions)[None, None]  # [1, 1, length, size]
        for name, window in self.windows.items():
            first = positions[:, None] + 1 - (window or context)  # the first position that it sees
            inputs[name] = mask = np.full((1, 1, length, context), self.mask_value, np.float32)
            mask[0, 0, :, :start][np.arange(start) >= first] = 0
            mask[0, 0, :, start : start + length][is_ancestor & (positions >= first)] = 0
        return inputs


def depths_of(parents: Sequence[int], length: int) -> Array:
    """How many positions after the call's start each row's token is."""
    depths: list[int] = []
    for parent in _padded(parents, length):
        depths.append(depths[parent] + 1 if parent >= 0 else 0)
    return np.array(depths)


def _padded(parents: Sequence[int], length: int) -> list[int]:
    return [*parents, *range(len(parents) - 1, length - 1)]
