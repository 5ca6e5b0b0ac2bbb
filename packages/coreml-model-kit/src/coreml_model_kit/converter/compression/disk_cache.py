"""Matrices of integers kept on disk, so that a model need not fit in memory."""

from pathlib import Path

import numpy as np

from coreml_model_kit.converter.compression.forms import Quantized
from mlprogram.types import Array, Shape

_HELD_BYTES = 2**27  # mapping a small matrix's file costs about as much as a product with it


class DiskCache:
    """The first matrices stay in memory. Of the rest, only the scales do."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held: dict[str, Quantized] = {}
        self._room = _HELD_BYTES
        self._entries: dict[str, tuple[Shape, Array, int]] = {}

    def __setitem__(self, name: str, matrix: Quantized) -> None:
        if matrix.values.nbytes <= self._room:
            self._held[name], self._room = matrix, self._room - matrix.values.nbytes
            return
        (self._folder / name).write_bytes(np.ascontiguousarray(matrix.values).data)
        self._entries[name] = matrix.shape, matrix.scales, matrix.bits

    def __getitem__(self, name: str) -> Quantized:
        """Without a copy, for brief use: it holds a file open."""
        if name in self._held:
            return self._held[name]
        shape, scales, bits = self._entries[name]
        values = np.memmap(self._folder / name, np.int8, "r", shape=shape)
        return Quantized(np.asarray(values), scales, bits)
