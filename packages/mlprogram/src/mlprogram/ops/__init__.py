"""What each MIL op means, in NumPy. One module for each family; importing it registers its ops."""

from mlprogram.ops import (  # noqa: F401
    activation,
    compression,
    convolution,
    elementwise,
    gathering,
    linear,
    normalization,
    pooling,
    reduction,
    shaping,
    slicing,
)
from mlprogram.ops.registry import HANDLERS, Context

__all__ = ["HANDLERS", "Context"]
