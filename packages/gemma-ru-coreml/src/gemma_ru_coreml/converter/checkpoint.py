"""The text model's weights, read a few at a time, with an adapter merged in."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from coreml_model_kit.checkpoint import Tensors
from coreml_model_kit.converter import Weight, palettize, to_fp16
from coreml_model_kit.errors import CheckpointError
from gemma_ru_coreml.contract import LM_HEAD, TEXT_PREFIXES, TOWERS, Compression
from gemma_ru_coreml.converter.adapter import Adapter
from gemma_ru_coreml.converter.config import Config
from mlprogram.types import Array

_TOKENS = "embed_tokens.weight"
_ROWS_AT_ONCE = 2048


class Weights:
    """Names are checked at once, so that a wrong checkpoint fails before minutes of work."""

    def __init__(self, folder: Path, config: Config, adapter: Path | None = None) -> None:
        self._config = config
        self._tensors = tensors = Tensors(folder)
        prefix = next((p for p in TEXT_PREFIXES if p + _TOKENS in tensors), TEXT_PREFIXES[0])
        self._shapes = config.tensor_shapes()
        self._stored = {name: prefix + name for name in self._shapes}
        self._shapes[LM_HEAD] = self._shapes[_TOKENS]
        is_tied = config.tie_word_embeddings and LM_HEAD not in tensors
        self._stored[LM_HEAD] = prefix + _TOKENS if is_tied else LM_HEAD

        for name, shape in self._shapes.items():
            tensors.read(self._stored[name], shape, slice(1))
        dead = config.dead_tensor_shapes()
        tensors.skip(*(prefix + name for name in dead), *(f"{tower}*" for tower in TOWERS))
        tensors.check_all_used()
        self._adapter = Adapter(adapter, self._shapes, dead) if adapter else None

    def chunk(self, layers: range, compression: Compression) -> dict[str, Weight]:
        """What a chunk of these layers stores. Vectors stay fp16."""
        starts = [f"layers.{layer}." for layer in layers]
        if layers.start == 0:
            starts.append("per_layer_")
        if layers.stop == len(self._config.kinds):
            starts.append("norm.")
        weights: dict[str, Weight] = {}
        for name in (name for name in self._shapes if name.startswith(tuple(starts))):
            half = to_fp16(self.read(name), name)
            weights[name] = palettize(half) if half.ndim == 2 and compression == "pal8" else half
        return weights

    def rows(self, name: str, kept: Array) -> Iterator[Array]:
        """The rows `kept`, in rising order, of a table: a block at a time, as float32."""
        for block in np.split(kept, np.flatnonzero(np.diff(kept // _ROWS_AT_ONCE)) + 1):
            first, last = int(block[0]), int(block[-1])
            yield self.read(name, slice(first, last + 1))[block - first]

    def read(self, name: str, rows: slice | None = None) -> Array:
        """As float32, merged."""
        if self._adapter and (whole := self._adapter.replacement(name, rows)) is not None:
            return whole
        weight = self._tensors.read(self._stored[name], self._shapes[name], rows)
        if weight.dtype.kind != "f":
            raise CheckpointError(
                f"{self._tensors.folder}: expected {name} in floats, found {weight.dtype}. "
                "Convert a checkpoint that is not quantized."
            )
        return self._adapter.merge(name, weight) if self._adapter else weight
