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
    y = node(op, x, axes, keepdims=keep_dims)
    if op not in ("ReduceMax", "ReduceMin"):
        return y
    # These two step over a NaN, which would hide a fault. This term is NaN where they did, else 0.
    magnitudes = x if x.op == "Abs" else node("Abs", x)
    return y + node("Min", node("ReduceSum", magnitudes, axes, keepdims=keep_dims), 0.0)


LOWERINGS.update({name: partial(_reduce, op) for name, op in _REDUCTIONS.items()})
