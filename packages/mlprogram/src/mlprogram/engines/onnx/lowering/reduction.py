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
    return node(op, x, axes, keepdims=keep_dims)


LOWERINGS.update({name: partial(_reduce, op) for name, op in _REDUCTIONS.items()})
