"""Reductions along axes, and the layers that are made of them."""

import math
from collections.abc import Callable
from functools import partial

from mlprogram.engines.native.kernels import NUMBERS
from mlprogram.engines.native.tape.tensors import FLOAT, INT, Tensor
from mlprogram.engines.native.tape.translations.registry import TRANSLATIONS, axis_of, translation
from mlprogram.engines.native.tape.views import dense
from mlprogram.ops.registry import Ints


def _reduce(kind: str, x: Tensor, axes: Ints) -> Tensor:
    """Keeps the axes, which are in order. A norm's squares and magnitudes never reach memory."""
    if kind == "SUM" and x.op == "MUL" and x.operands[0] is x.operands[1]:
        kind, x = "SUM_OF_SQUARES", x.operands[0]
    elif kind == "GREATEST" and x.op == "ABS":
        kind, x = "PEAK", x.operands[0]
    elif (kind, x.dtype) == ("SUM", INT):
        kind = "INT_SUM"
    if x.dtype != FLOAT and kind != "INT_SUM":
        raise NotImplementedError
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    if axes[-1] - axes[0] >= len(axes):  # they are not side by side
        x = x.transpose([*(axis for axis in range(x.rank) if axis not in axes), *axes])
        axes = tuple(range(x.rank - len(axes), x.rank))
    outer, inner = math.prod(x.shape[: axes[0]]), math.prod(x.shape[axes[-1] + 1 :])
    source, result = x.dense_view.reshaped((outer, x.size // outer // inner, inner)), dense(shape)
    x.tape.emit("REDUCE", [result, source], NUMBERS[kind])
    return x.viewed(result)


def _mean(x: Tensor, axes: Ints) -> Tensor:
    total = _reduce("SUM", x, axes)
    return total / (x.size // total.size)


def peak(x: Tensor) -> Tensor:
    """The greatest magnitude, as a scalar. It is NaN if any value is."""
    return _reduce("PEAK", x.reshape(-1), (0,)).reshape()


def _axes(x: Tensor, axes: Ints | None) -> Ints:
    chosen = sorted(range(x.rank) if axes is None else (axis_of(each, x.rank) for each in axes))
    if not chosen or len(set(chosen)) < len(chosen):
        raise NotImplementedError
    return tuple(chosen)


def _reduction(
    function: Callable[[Tensor, Ints], Tensor], x: Tensor, axes: Ints | None, keep_dims: bool
) -> Tensor:
    y = function(x, axes := _axes(x, axes))
    return y if keep_dims else y.reshape(*(n for axis, n in enumerate(x.shape) if axis not in axes))


_REDUCTIONS: dict[str, Callable[[Tensor, Ints], Tensor]] = {
    "reduce_l2_norm": lambda x, axes: _reduce("SUM", x * x, axes).apply("SQRT"),
    "reduce_max": partial(_reduce, "GREATEST"),
    "reduce_mean": _mean,
    "reduce_min": partial(_reduce, "LEAST"),
    "reduce_sum": partial(_reduce, "SUM"),
    "reduce_sum_square": lambda x, axes: _reduce("SUM", x * x, axes),
}
TRANSLATIONS.update({name: partial(_reduction, each) for name, each in _REDUCTIONS.items()})


@translation
def layer_norm(
    x: Tensor, axes: Ints | None, gamma: Tensor | None, beta: Tensor | None, epsilon: float
) -> Tensor:
    axes = _axes(x, axes)
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    y = x - _mean(x, axes)
    y = y / (_mean(y * y, axes) + epsilon).apply("SQRT")
    y = y if gamma is None else y * gamma.reshape(*shape)
    return y if beta is None else y + beta.reshape(*shape)


@translation
def softmax(x: Tensor, axis: int) -> Tensor:
    """Emitted only when its result is read: `as_attention` may first claim it."""
    axes = (axis_of(axis, x.rank),)
    if x.dtype != FLOAT:
        raise NotImplementedError

    def shares() -> Tensor:
        weights = (x - _reduce("GREATEST", x, axes)).apply("EXP")
        return weights / _reduce("SUM", weights, axes)

    return Tensor(x.tape, x.shape, FLOAT, "softmax", [x], lambda: shares().view, axes[0] - x.rank)
