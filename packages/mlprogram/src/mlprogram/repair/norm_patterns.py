"""Finds the norms of a function by what they compute, however an exporter spelled them.

A candidate is any product whose two sides are made from one value alone, with a sum on the way.
Those ops are run on trial rows, which give the gain and the epsilon, and then on rows of other
sizes, which show whether they really are a norm.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from mlprogram import ops
from mlprogram.analysis.dataflow import RESHAPES, variables
from mlprogram.engines.numpy.model import Excerpt, NumpyModel
from mlprogram.errors import Error
from mlprogram.reader.program import Block, Op, Variable
from mlprogram.reader.signature import Description, Signature
from mlprogram.repair.editing import Edit
from mlprogram.repair.survey import Survey
from mlprogram.types import Array, Shape

_SUMS = {"reduce_l2_norm", "reduce_mean", "reduce_sum", "reduce_sum_square"}
_PARTS = RESHAPES | _SUMS | {
    "abs", "add", "cast", "clip", "inverse", "maximum", "mul", "pow", "real_div", "reduce_max",
    "rsqrt", "sqrt", "square", "sub", "tile",
}  # fmt: skip
_MOST_OPS = 24  # in one norm
_LARGE, _SMALL = 1e6, 1e-12  # rows for which epsilon counts for nothing, and for everything
_TOLERANCE = 2e-3


@dataclass(frozen=True)
class Norm:
    """`result = gain * c / sqrt(mean(c * c) + epsilon) + bias`, with the mean over `axes`.

    c is `x`, less its mean if the norm `is_centred`. `ops` compute it, and the last gives `result`.
    """

    x: str
    ops: tuple[Op, ...]
    axes: tuple[int, ...]
    is_centred: bool
    epsilon: float
    gain: Array
    bias: Array | None = None

    @property
    def result(self) -> Variable:
        return self.ops[-1].outputs[0]


class Norms:
    """Rows are tried only for the candidates that are asked about, since that takes time."""

    def __init__(self, edit: Edit, survey: Survey) -> None:
        self._edit, self._survey = edit, survey
        self._tried: dict[Op, Norm | None] = {}

    @cached_property
    def candidates(self) -> dict[Op, tuple[str, tuple[Op, ...]]]:
        """For each op that may end a norm, the value that it is made from and the ops between."""
        edit, order = self._edit, {op: index for index, op in enumerate(self._edit.top_ops)}
        lineage: dict[str, list[str]] = {}  # all that a value is made from alone, nearest first
        found: dict[Op, tuple[str, tuple[Op, ...]]] = {}
        for op in edit.top_ops:
            operands = {name for name in variables(op) if not edit.is_constant(name)}
            if op.type == "layer_norm" and len(operands) == 1:
                found[op] = operands.pop(), (op,)
            if op.type not in _PARTS or not operands:
                continue
            first, *others = ([name, *lineage.get(name, ())] for name in operands)
            common = [name for name in first if all(name in each for each in others)]
            lineage[op.outputs[0].name] = common[:_MOST_OPS]
            if others and common and op.type in ("mul", "real_div"):
                between = sorted(set(self._between(common[0], op)), key=order.__getitem__)
                if any(each.type in _SUMS for each in between):
                    found[op] = common[0], tuple(between)
        return found

    def ending_at(self, op: Op) -> Norm | None:
        if op not in self._tried:
            x, between = self.candidates[op]
            shape = self._survey.shapes.get(x)
            if shape is None or shape != self._survey.shapes.get(op.outputs[0].name):
                self._tried[op] = None
            elif op.type == "layer_norm":
                self._tried[op] = self._layer_norm(x, op, shape)
            else:
                self._tried[op] = self._fit(x, between, shape)
        return self._tried[op]

    def _between(self, x: str, last: Op) -> Iterator[Op]:
        pending, seen = [last], {x}
        while pending:
            yield (op := pending.pop())
            for name in set(variables(op)) - seen:
                seen.add(name)
                if not self._edit.is_constant(name):
                    pending.append(self._edit.producers[name])

    def _axes(self, op: Op, rank: int) -> tuple[int, ...]:
        given = self._edit.value(op, "axes")
        axes = range(rank) if given is None else given.reshape(-1).tolist()
        return tuple(sorted(axis % rank for axis in axes))

    def _layer_norm(self, x: str, op: Op, shape: Shape) -> Norm | None:
        axes = self._axes(op, len(shape))
        spread = [size if axis in axes else 1 for axis, size in enumerate(shape)]
        gamma, beta, epsilon = (self._edit.value(op, each) for each in ("gamma", "beta", "epsilon"))
        if (gamma is None and "gamma" in op.inputs) or (beta is None and "beta" in op.inputs):
            return None  # they are compressed
        gain = np.ones(()) if gamma is None else gamma.reshape(spread)
        bias = None if beta is None else beta.reshape(spread)
        return Norm(x, (op,), axes, True, 1e-5 if epsilon is None else float(epsilon), gain, bias)

    def _fit(self, x: str, between: tuple[Op, ...], shape: Shape) -> Norm | None:
        axes = self._axes(next(op for op in between if op.type in _SUMS), len(shape))
        random = np.random.default_rng(0)
        # No value is near 0, so each gives its own gain. The mean is not 0, so centring shows.
        rows = random.uniform(1, 2, shape) * random.choice([-1, 1], shape) + 0.25
        spiky = rows * np.where(random.random(shape) < 0.05, 30, 1)
        try:
            model = self._model(x, between)
            large, small = (_run(model, x, rows * size) for size in (_LARGE, _SMALL))
            for is_centred in (False, True):
                centred = rows - rows.mean(axes, keepdims=True) * is_centred
                norm = _estimate(Norm(x, between, axes, is_centred, 0, large), centred, small)
                sizes = (1, 1e3, 1e-3, norm.epsilon**0.5 or 1)
                if all(_agrees(norm, model, spiky * size) for size in sizes):
                    return norm
        except (Error, *ops.FAILURES):
            pass
        return None

    def _model(self, x: str, between: tuple[Op, ...]) -> NumpyModel:
        edit = self._edit
        constants = {each: None for op in between for each in edit.constants_behind(op)}
        result = between[-1].outputs[0].name
        body = Block((Variable(x, edit.type(x)),), (*constants, *between), (result,))
        name, nothing = edit.function.name, Signature(inputs={}, outputs={}, states={})
        described = Description(
            specification_version=0, default_function=name, functions={name: nothing}
        )
        return NumpyModel(Excerpt(Path(), described, replace(edit.function, body=body)), name)


def _estimate(norm: Norm, rows: Array, small: Array) -> Norm:
    """`norm.gain` is still the result for `rows` when they are large, and `small` for tiny ones."""
    with np.errstate(all="ignore"):
        gains = norm.gain * np.sqrt(np.square(rows).mean(norm.axes, keepdims=True)) / rows
        first = tuple(slice(None) if axis in norm.axes else slice(1) for axis in range(rows.ndim))
        gain = gains[first]
        epsilon = float(np.nanmedian(np.square(gain * rows * _SMALL / small)))
    if np.allclose(gain, gain.flat[0], rtol=1e-4):
        gain = np.median(gain)
    has_epsilon = 1e3 * _SMALL**2 < epsilon < np.inf
    return replace(norm, gain=np.asarray(gain), epsilon=epsilon if has_epsilon else 0.0)


def _run(model: NumpyModel, x: str, rows: Array) -> Array:
    (result,) = model.evaluate({x: rows.astype(np.float32)}, {})
    return np.asarray(result, np.float64)


def _agrees(norm: Norm, model: NumpyModel, rows: Array) -> bool:
    centred = rows - rows.mean(norm.axes, keepdims=True) * norm.is_centred
    squares = np.square(centred).mean(norm.axes, keepdims=True)
    expected = norm.gain * centred / np.sqrt(squares + norm.epsilon)
    error = np.linalg.norm(_run(model, norm.x, rows) - expected)
    return bool(error <= _TOLERANCE * np.linalg.norm(expected))
