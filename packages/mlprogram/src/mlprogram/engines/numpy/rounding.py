"""Rounding to fp16 at speed: under `numpy-fp16` it follows nearly every op.

NumPy converts halves one at a time, and ten times slower again for the subnormals that fill a
softmax. A few whole-array passes over blocks that stay in cache give the same bits.
"""

import numpy as np

from mlprogram.dtypes import round_to_fp16
from mlprogram.types import Array

FP16_MAX = 65504.0
FP16_OVERFLOW = 65520.0
"""The least magnitude that rounds to infinity."""

_BLOCK = 1 << 15
_SMALL = 1 << 10  # below this, the passes' own overhead costs more than they save
_EXPONENT = np.int32(0x7F800000)
_LEAST_NORMAL = np.float32(2.0**-14)
_GREATEST_POWER = np.float32(2.0**15)
_MANTISSA_STEP = np.float32(2.0**-10)


def round_quickly(values: Array) -> Array:
    """`round_to_fp16`, for a caller that has turned NumPy's warnings off."""
    if values.size < _SMALL or values.dtype != np.float32:
        return values.astype(np.float16).astype(np.float32)
    return round_with_peak(values)[0]


def round_with_peak(values: Array) -> tuple[Array, float]:
    """fp32 `values` at their nearest fp16, ties to even, and their largest magnitude before that.

    The peak is NaN if any value is.
    """
    if values.size < _SMALL:
        return round_to_fp16(values), float(np.abs(values).max(initial=0))
    flat = values.reshape(-1)
    rounded = np.empty(flat.size, np.float32)
    scratch = np.empty(min(flat.size, _BLOCK), np.float32)
    extremes = []
    for start in range(0, flat.size, _BLOCK):
        block, out = flat[start : start + _BLOCK], rounded[start : start + _BLOCK]
        extremes += [block.max(), -block.min()]
        # fp16's spacing near a value is its leading bit / 1024, and constant among subnormals.
        spacing = scratch[: block.size]
        np.bitwise_and(block.view(np.int32), _EXPONENT, out=spacing.view(np.int32))
        spacing.clip(_LEAST_NORMAL, _GREATEST_POWER, out=spacing)
        spacing *= _MANTISSA_STEP
        np.divide(block, spacing, out=out)
        np.rint(out, out=out)
        out *= spacing
    peak = float(np.array(extremes).max())
    if not peak < FP16_OVERFLOW:
        rounded[np.abs(rounded) > FP16_MAX] *= np.inf
    return rounded.reshape(values.shape), peak
