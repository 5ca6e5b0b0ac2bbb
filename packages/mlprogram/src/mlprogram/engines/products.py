"""How high the sums inside a product climb: the Neural Engine overflows on partial sums too.

Its order of summation is not published. Terms are taken in stored order, and the running sum is
read at up to 16 points. That costs a second product, so it is done only when the Cauchy-Schwarz
bound, which holds for any order, leaves room for an overflow.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from mlprogram import ops
from mlprogram.arrays import Array
from mlprogram.dataflow import Dataflow
from mlprogram.reader.program import Op

PRODUCT_LIMIT = 32768.0
_POINTS = 16


def is_limited_product(op: Op, flow: Dataflow) -> bool:
    """Whether the op overflows at half of fp16's range. A convolution with one tap does not."""
    if op.type in ("conv", "conv_transpose"):
        return any(size != 1 for size in flow.shape(op, "weight")[2:])
    return op.type in ("linear", "matmul")


class PartialSums:
    """Follows one `linear`, `matmul`, `conv` or `conv_transpose`."""

    def __init__(self, op: Op, flow: Dataflow) -> None:
        self._op = op
        self._context = ops.Context(op, flow.function.opset)
        self._right = "y" if op.type == "matmul" else "weight"
        self._right_is_constant = flow.is_constant(op.inputs[self._right][0])
        self._right_norm: float | None = None

    def reach(self, arguments: Mapping[str, Any], peak: float) -> float:
        """The result's `peak`, or that of a partial sum if one could overflow and is higher."""
        if peak >= PRODUCT_LIMIT or not PRODUCT_LIMIT <= self._bound(arguments) < math.inf:
            return peak
        total = None
        for part in self._parts(arguments):
            (result,) = ops.HANDLERS[self._op.type].run(part, self._context)
            total = result if total is None else total + result
            peak = max(peak, float(np.abs(total).max(initial=0)))
        return peak

    def _bound(self, arguments: Mapping[str, Any]) -> float:
        x, right = arguments["x"], arguments[self._right]
        x_axis, right_axis = self._axes(arguments)
        if self._right_norm is None or not self._right_is_constant:
            self._right_norm = _longest(right, right_axis)
        # A convolution's window holds one column of channels for each tap.
        taps = math.prod(right.shape[2:]) if self._op.type.startswith("conv") else 1
        return _longest(x, x_axis) * self._right_norm * taps

    def _axes(self, arguments: Mapping[str, Any]) -> tuple[int, int]:
        """The axis of each operand that is summed over."""
        if self._op.type == "matmul":
            x, y = arguments["x"], arguments["y"]
            return (
                -2 if arguments.get("transpose_x") and x.ndim > 1 else -1,
                -1 if arguments.get("transpose_y") or y.ndim == 1 else -2,
            )
        return {"linear": (-1, 1), "conv": (1, 1), "conv_transpose": (1, 0)}[self._op.type]

    def _parts(self, arguments: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Arguments for products, without the bias, that add up to the whole."""
        x, right = arguments["x"], arguments[self._right]
        x_axis, right_axis = self._axes(arguments)
        rest = {name: value for name, value in arguments.items() if name != "bias"}
        if self._op.type in ("linear", "matmul"):
            for start, stop in _spans(x.shape[x_axis]):
                span = np.arange(start, stop)
                yield rest | {"x": x.take(span, x_axis), self._right: right.take(span, right_axis)}
            return
        # Groups and taps make a convolution hard to cut, so all but some weights are zeroed.
        terms = [1 if axis == 1 - right_axis else size for axis, size in enumerate(right.shape)]
        order = np.arange(math.prod(terms)).reshape(terms)
        for start, stop in _spans(order.size):
            yield rest | {"weight": right * ((start <= order) & (order < stop))}


def _spans(length: int) -> Iterator[tuple[int, int]]:
    return pairwise(sorted({length * point // _POINTS for point in range(_POINTS + 1)}))


def _longest(array: Array, axis: int) -> float:
    """The greatest Euclidean length among the vectors along an axis."""
    vectors = array.swapaxes(axis, -1)
    return math.sqrt(np.einsum("...i,...i->...", vectors, vectors).max(initial=0))
