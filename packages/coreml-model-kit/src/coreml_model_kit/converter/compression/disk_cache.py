"""Compressed matrices kept on disk, so that a model need not fit in memory."""

import itertools
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from coreml_model_kit.converter.compression.forms import Factored, Matrix, Palettized, Quantized
from mlprogram.types import Shape


class DiskCache:
    """Only a matrix's elements go to a file. The rest, such as its scales, stays in memory."""

    def __init__(self, folder: Path) -> None:
        self._paths = (folder / str(number) for number in itertools.count())
        self._entries: dict[Hashable, tuple[Path, Any, Shape, Any]] = {}

    def __setitem__(self, key: Hashable, matrix: Matrix) -> None:
        core = matrix.core if isinstance(matrix, Factored) else matrix
        assert isinstance(core, Palettized | Quantized)
        elements = core.indices if isinstance(core, Palettized) else core.values
        (path := next(self._paths)).write_bytes(np.ascontiguousarray(elements).data)
        self._entries[key] = path, elements.dtype, elements.shape, _holding(matrix, None)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def __getitem__(self, key: Hashable) -> Matrix:
        path, dtype, shape, rest = self._entries[key]
        return _holding(rest, np.fromfile(path, dtype).reshape(shape))

    def mapped(self, key: Hashable) -> Matrix:
        """Without a copy, for brief use: it holds a file open."""
        path, dtype, shape, rest = self._entries[key]
        return _holding(rest, np.asarray(np.memmap(path, dtype, "r", shape=shape)))

    def clear(self) -> None:
        while self._entries:
            _, (path, *_) = self._entries.popitem()
            path.unlink()


def _holding(matrix: Any, elements: Any) -> Any:
    if isinstance(matrix, Factored):
        return replace(matrix, core=_holding(matrix.core, elements))
    return replace(matrix, **{"indices" if isinstance(matrix, Palettized) else "values": elements})
