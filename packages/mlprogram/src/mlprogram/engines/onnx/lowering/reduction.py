"""Reductions along axes."""

from functools import partial

from mlprogram.engines.onnx.graph import Value, node
from mlprogram.engines.onnx.lowering.registry import LOWERINGS
from mlprogram.ops.registry import Ints

_REDUCTIONS = {
    "reduce_l2_norm": "ReduceL2",
    "reduce_max": "ReduceMax",
    "reduce_mean": "ReduceMean",
    "reduce_min": "ReduceMin",
    "reduce_sum": "ReduceSum",
    "reduce_sum_square": "ReduceSumSquare",
}


def _reduce(op: str, x: Value, axes: Ints | None, keep_dims: bool) -> Value:
    if axes == () or x.rank == 0:
        raise NotImplementedError
    y = _kernel(op, x, x.sizes, axes, keep_dims)
    if op not in ("ReduceMax", "ReduceMin"):
        return y
    # These two step over a NaN, which would hide a fault. This term is NaN where they did, else 0.
    magnitudes = x if x.op == "Abs" else node("Abs", x)
    return y + node("Min", _kernel("ReduceSum", magnitudes, x.sizes, axes, keep_dims), 0.0)


def _kernel(
    op: str, x: Value, sizes: tuple[int | None, ...], axes: Ints | None, keep_dims: bool
) -> Value:
    """Over the channels of one item, the kernel is several times faster without the batch axis."""
    if axes == (1,) and sizes[0] == 1 and len(sizes) > 2:
        y = node(op, node("Squeeze", x, [0]), [0], keepdims=keep_dims)
        return node("Unsqueeze", y, [0])
    return node(op, x, axes, keepdims=keep_dims)


LOWERINGS.update({name: partial(_reduce, op) for name, op in _REDUCTIONS.items()})
