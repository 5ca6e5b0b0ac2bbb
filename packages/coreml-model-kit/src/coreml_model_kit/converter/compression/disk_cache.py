"""Matrices of integers kept on disk, so that a model need not fit in memory."""

from pathlib import Path

import numpy as np

from coreml_model_kit.converter.compression.forms import Quantized
from mlprogram.types import Array, Shape


class DiskCache:
    """Only a matrix's values go to a file. Its scales stay in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._entries: dict[str, tuple[Shape, Array, int]] = {}

    def __setitem__(self, name: str, matrix: Quantized) -> None:
        (self._folder / name).write_bytes(np.ascontiguousarray(matrix.values).data)
        self._entries[name] = matrix.shape, matrix.scales, matrix.bits

    def __getitem__(self, name: str) -> Quantized:
        """Without a copy, for brief use: it holds a file open."""
        shape, scales, bits = self._entries[name]
        values = np.memmap(self._folder / name, np.int8, "r", shape=shape)
        return Quantized(np.asarray(values), scales, bits)
