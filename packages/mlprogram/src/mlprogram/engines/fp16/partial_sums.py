"""How high the sums inside a product climb: the Neural Engine overflows on partial sums too.

Its order of summation is not published. Terms are taken in stored order, and the running sum is
read at up to 16 points. That costs a second product, so it is done only when the Cauchy-Schwarz
bound, which holds for any order, leaves room for an overflow.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mlprogram import ops
from mlprogram.analysis.dataflow import CONVOLUTIONS, Dataflow
from mlprogram.reader.program import Op
from mlprogram.types import Array

PRODUCT_LIMIT = 32768.0
_POINTS = 16


class _Factor(NamedTuple):
    """An operand, and the axis of it that is summed over."""

    array: Array
    axis: int

    def norm(self) -> float:
        """The greatest Euclidean length among the vectors along that axis."""
        vectors = self.array.swapaxes(self.axis, -1)
        return math.sqrt(np.einsum("...i,...i->...", vectors, vectors).max(initial=0))

    def terms(self, start: int, stop: int) -> Array:
        return self.array.swapaxes(self.axis, -1)[..., start:stop].swapaxes(self.axis, -1)


def is_limited_product(op: Op, flow: Dataflow) -> bool:
    """Whether the op overflows at half of fp16's range. A convolution with one tap does not."""
    if op.type in CONVOLUTIONS:
        return any(size != 1 for size in flow.shape(op, "weight")[2:])
    return op.type in ("einsum", "linear", "matmul")


class PartialSums:
    """Follows one op for which `is_limited_product` holds."""

    def __init__(self, op: Op, flow: Dataflow) -> None:
        self._op = op
        self._context = ops.Context(op, flow.function.opset)
        self._right = {"einsum": "values", "matmul": "y"}.get(op.type, "weight")
        self._right_is_constant = flow.is_constant(op.inputs[self._right][-1])
        self._right_norm: float | None = None

    def reach(self, arguments: Mapping[str, Any], peak: float) -> float:
        """The result's `peak`, or that of a partial sum if one could overflow and is higher."""
        left, right = self._factors(arguments)
        if peak >= PRODUCT_LIMIT or not PRODUCT_LIMIT <= self._bound(left, right) < math.inf:
            return peak
        settings = {name: value for name, value in arguments.items() if name != "bias"}
        total: Any = 0
        for a, b in self._parts(left, right):
            operands = {"values": (a, b)} if self._op.type == "einsum" else {"x": a, self._right: b}
            total = total + ops.HANDLERS[self._op.type].run(settings | operands, self._context)[0]
            peak = max(peak, float(np.abs(total).max(initial=0)))
        return peak

    def _factors(self, arguments: Mapping[str, Any]) -> tuple[_Factor, _Factor]:
        if self._op.type == "einsum":  # MIL has "nchw,nwhu->nchu", with or without the n
            a, b = arguments["values"]
            return _Factor(a, -1), _Factor(b, -3)
        a, b = arguments["x"], arguments[self._right]
        if self._op.type == "matmul":
            return (
                _Factor(a, -2 if arguments.get("transpose_x") and a.ndim > 1 else -1),
                _Factor(b, -1 if arguments.get("transpose_y") or b.ndim == 1 else -2),
            )
        axes = {"linear": (-1, 1), "conv": (1, 1), "conv_transpose": (1, 0)}[self._op.type]
        return _Factor(a, axes[0]), _Factor(b, axes[1])

    def _bound(self, left: _Factor, right: _Factor) -> float:
        if self._right_norm is None or not self._right_is_constant:
            self._right_norm = right.norm()
        # A convolution's window holds one column of channels for each tap.
        taps = math.prod(right.array.shape[2:]) if self._op.type in CONVOLUTIONS else 1
        return left.norm() * self._right_norm * taps

    def _parts(self, left: _Factor, right: _Factor) -> Iterator[tuple[Array, Array]]:
        """Pairs of operands whose products add up to the whole."""
        if self._op.type not in CONVOLUTIONS:
            for start, stop in _spans(left.array.shape[left.axis]):
                yield left.terms(start, stop), right.terms(start, stop)
            return
        # Groups and taps make a convolution hard to cut, so all but some weights are zeroed.
        shape = list(right.array.shape)
        shape[1 - right.axis] = 1  # the output channels
        order = np.arange(math.prod(shape)).reshape(shape)
        for start, stop in _spans(order.size):
            yield left.array, right.array * ((start <= order) & (order < stop))


def _spans(length: int) -> Iterator[tuple[int, int]]:
    return pairwise(sorted({length * point // _POINTS for point in range(_POINTS + 1)}))
