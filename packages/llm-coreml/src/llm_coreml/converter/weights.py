"""A family's weights as Llama would hold them, so that one architecture serves all."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from coreml_model_kit.checkpoint import Weights
from coreml_model_kit.llm_names import LM_HEAD, TOKENS
from mlprogram.types import Array, Shape

_NAME = re.compile(r"(layers\.\d+\.|)(.+)(\.weight|\.bias)")


class LlamaWeights:
    """`shapes` has Llama's names, and `stored_as` the checkpoint's, under which an adapter merges.

    `factors` has what the model multiplies a module's output by. That goes into its weights.
    """

    def __init__(
        self,
        folder: Path,
        shapes: Mapping[str, Shape],
        adapter: Path | None,
        *,
        is_tied: bool,
        stored_as: Mapping[str, str],
        factors: Mapping[str, float],
        head_size: int,
        turning_pairs: int,
    ) -> None:
        self.shapes, self._factors = {**shapes, LM_HEAD: shapes[TOKENS]}, factors
        self._head_order = _head_order(head_size, turning_pairs)
        self._places = {LM_HEAD: (LM_HEAD, slice(None))}
        stored: dict[str, Shape] = {}
        for name, (rows, *others) in shapes.items():
            key = _NAME.sub(lambda part: part[1] + stored_as.get(part[2], part[2]) + part[3], name)
            start = stored[key][0] if key in stored else 0
            stored[key] = (start + rows, *others)
            self._places[name] = key, slice(start, start + rows)
        self._weights = Weights(folder, stored, adapter, is_tied=is_tied)

    def read(self, name: str) -> Array:
        key, rows = self._places[name]
        weight = self._weights.read(key)[rows]
        if name.rpartition(".")[0].endswith(("q_proj", "k_proj")):
            heads = weight.reshape(-1, len(self._head_order), *weight.shape[1:])
            weight = heads.take(self._head_order, 1).reshape(weight.shape)
        return self._scaled(name, weight)

    def rows(self, name: str, kept: Array) -> Iterator[Array]:
        return (self._scaled(name, block) for block in self._weights.rows(name, kept))

    def _scaled(self, name: str, weight: Array) -> Array:
        factor = self._factors.get(name.rpartition(".")[0], 1)
        return weight if factor == 1 else weight * factor


def _head_order(size: int, pairs: int) -> Array:
    """Where only a head's first values turn, this order makes them Llama's pairs: i and i + size/2.

    No score changes, since queries and keys get the same order.
    """
    turning, still = np.arange(2 * pairs), np.arange(2 * pairs, size)
    return np.hstack([turning.reshape(2, pairs), still.reshape(2, size // 2 - pairs)]).ravel()
