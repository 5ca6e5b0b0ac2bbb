"""MIL ops in ONNX terms. The modules mirror `mlprogram.ops`; importing one registers its ops."""

from mlprogram.engines.onnx.lowering import (  # noqa: F401
    activation,
    convolution,
    elementwise,
    gathering,
    linear,
    normalization,
    reduction,
    shaping,
    slicing,
)
from mlprogram.engines.onnx.lowering.registry import LOWERINGS, lower

__all__ = ["LOWERINGS", "lower"]
