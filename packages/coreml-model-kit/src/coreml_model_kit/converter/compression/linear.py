"""Integers with a scale for each row."""

import numpy as np

from coreml_model_kit.converter.compression.forms import Quantized
from mlprogram.types import Array


def quantize(weight: Array, bits: int = 8) -> Quantized:
    """Symmetric, one scale for each row: scales for blocks would leave the Neural Engine."""
    top = 2 ** (bits - 1) - 1
    rows = weight.reshape(len(weight), -1).astype(np.float32, copy=False)
    scales = (np.abs(rows).max(axis=1) / top).astype(np.float16)
    values = np.rint(rows / np.where(scales == 0, 1, scales)[:, None]).clip(-top, top)
    return Quantized(values.astype(np.int8).reshape(weight.shape), scales, bits)
