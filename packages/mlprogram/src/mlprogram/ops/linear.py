"""Matrix products."""

from mlprogram.arrays import Array
from mlprogram.ops.registry import op


@op
def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """x: [..., in], weight: [out, in]."""
    y = x.reshape(-1, x.shape[-1]) @ weight.T
    if bias is not None:
        y += bias
    return y.reshape(*x.shape[:-1], len(weight))


@op
def matmul(x: Array, y: Array, transpose_x: bool = False, transpose_y: bool = False) -> Array:
    if transpose_x and x.ndim > 1:
        x = x.swapaxes(-1, -2)
    if transpose_y and y.ndim > 1:
        y = y.swapaxes(-1, -2)
    return x @ y
