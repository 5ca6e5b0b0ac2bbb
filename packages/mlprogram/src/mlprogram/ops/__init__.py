"""What each MIL op means, in NumPy. One module for each family; importing it registers its ops."""

from mlprogram.ops import (  # noqa: F401
    activation,
    compression,
    control_flow,
    convolution,
    elementwise,
    gathering,
    linear,
    normalization,
    pooling,
    prediction,
    recurrent,
    reduction,
    resizing,
    sampling,
    shaping,
    shuffling,
    slicing,
)
from mlprogram.ops.registry import FAILURES, HANDLERS, Context, Handler, explain, run_op

__all__ = ["FAILURES", "HANDLERS", "Context", "Handler", "explain", "run_op"]
