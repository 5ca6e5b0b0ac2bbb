"""The forms in which a package stores a weight."""

from dataclasses import dataclass

import numpy as np

from coreml_model_kit.errors import CheckpointError
from mlprogram.types import Array, Shape


@dataclass(frozen=True, eq=False)
class Palettized:
    """One fp16 `palette` [2**bits] for the whole tensor, and a uint8 index for each element."""

    indices: Array
    palette: Array

    @property
    def shape(self) -> Shape:
        return self.indices.shape

    def reshape(self, *shape: int) -> "Palettized":
        return Palettized(self.indices.reshape(shape), self.palette)


@dataclass(frozen=True, eq=False)
class Quantized:
    """Signed `values` [rows, ...] of `bits` each, times one fp16 scale for each row [rows]."""

    values: Array
    scales: Array
    bits: int

    @property
    def shape(self) -> Shape:
        return self.values.shape

    def reshape(self, *shape: int) -> "Quantized":
        return Quantized(self.values.reshape(shape), self.scales, self.bits)


Weight = Array | Palettized | Quantized


def to_fp16(array: Array, name: str) -> Array:
    """A dense fp16 copy. Do this in NumPy: a constant that a graph casts is stored as fp32."""
    with np.errstate(over="ignore"):
        half = np.ascontiguousarray(array.astype(np.float16))
    if not np.isfinite(half).all():
        raise CheckpointError(f"{name}: it reaches {np.abs(array).max():.3g}, and fp16 only 65504.")
    return half
