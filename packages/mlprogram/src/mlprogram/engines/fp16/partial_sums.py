"""How high the sums inside a product climb: the Neural Engine overflows on partial sums too.

Its order of summation is not published. Terms are taken in stored order, which gives every
overflow that was recorded on an M4. Nothing is done unless the Cauchy-Schwarz bound leaves room for
one, and a run of terms is opened only if its positive or its negative terms alone would get there.
"""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mlprogram import ops
from mlprogram.analysis.dataflow import CONVOLUTIONS, Dataflow
from mlprogram.reader.program import Op
from mlprogram.types import Array

PRODUCT_LIMIT = 32768.0
_PARTS = 4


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
    """Whether the op overflows at half of fp16's range. One that sums nothing does not."""
    if op.type in CONVOLUTIONS:
        first, second, *taps = flow.shape(op, "weight")
        channels = second if op.type == "conv" else first and first // _groups(op, flow)
        return any(size != 1 for size in (channels, *taps))
    return op.type in ("einsum", "linear", "matmul")


class PartialSums:
    """Follows one op for which `is_limited_product` holds."""

    def __init__(self, op: Op, flow: Dataflow) -> None:
        self._op = op
        self._context = ops.Context(op, flow.function.opset)
        self._right = {"einsum": "values", "matmul": "y"}.get(op.type, "weight")
        self._right_is_constant = flow.is_constant(op.inputs[self._right][-1])
        self._is_grouped = _groups(op, flow) != 1
        self._right_norm: float | None = None

    def reach(self, arguments: Mapping[str, Any], peak: float) -> float:
        """The result's `peak`, or else that of the first partial sum to overflow."""
        left, right = self._factors(arguments)
        if peak >= PRODUCT_LIMIT or not PRODUCT_LIMIT <= self._bound(left, right) < math.inf:
            return peak
        settings = {name: value for name, value in arguments.items() if name != "bias"}

        def multiply(a: Array, b: Array) -> Array:
            operands = {"values": (a, b)} if self._op.type == "einsum" else {"x": a, self._right: b}
            return ops.HANDLERS[self._op.type].run(settings | operands, self._context)[0]

        total: Any = 0
        pending = [(0, right.array.shape[right.axis] * self._taps(right))]
        while pending:
            start, stop = pending.pop()
            a, b = self._part(left, right, start, stop)
            step = multiply(a, b)
            if stop - start > 1:
                furthest = np.abs(total + step / 2) + multiply(np.abs(a), np.abs(b)) / 2
                if furthest.max(initial=0) >= PRODUCT_LIMIT:
                    cuts = {start + (stop - start) * n // _PARTS for n in range(_PARTS + 1)}
                    pending += reversed(list(pairwise(sorted(cuts))))
                    continue
            total = total + step
            if (reached := float(np.abs(total).max(initial=0))) >= PRODUCT_LIMIT:
                return reached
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
        return left.norm() * self._right_norm * self._taps(right)

    def _taps(self, right: _Factor) -> int:
        """A convolution's window holds one column of channels for each tap."""
        return math.prod(right.array.shape[2:]) if self._op.type in CONVOLUTIONS else 1

    def _part(self, left: _Factor, right: _Factor, start: int, stop: int) -> tuple[Array, Array]:
        """The operands whose product is the sum of these terms."""
        if self._op.type not in CONVOLUTIONS:
            return left.terms(start, stop), right.terms(start, stop)
        # Groups and taps make a convolution hard to cut, so the other weights are zeroed.
        shape = list(right.array.shape)
        shape[1 - right.axis] = 1  # the output channels
        order = _Factor(np.arange(math.prod(shape)).reshape(shape), right.axis)
        taps = self._taps(right)
        if self._is_grouped:
            x, weight, places = left.array, right.array, order.array
        else:
            channels = start // taps, -(-stop // taps)
            x, weight, places = (each.terms(*channels) for each in (left, right, order))
        return x, weight * ((start <= places) & (places < stop))


def _groups(op: Op, flow: Dataflow) -> int:
    groups = flow.value(op, "groups")
    return 1 if groups is None else int(groups.item())
