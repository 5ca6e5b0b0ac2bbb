"""Weights that stay at two bytes each, for the kernels. Nothing is rounded to get there."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mlprogram.dtypes import widen
from mlprogram.engines.numpy.constants import materialize, shared
from mlprogram.engines.numpy.plan import Plan, Step
from mlprogram.reader.program import Constant, Op
from mlprogram.types import Array

BFLOAT16 = np.dtype(np.uint16)
"""The upper halves of fp32 values whose lower halves are all zero. NumPy has no such dtype."""

NARROW = {"conv": "weight", "gather": "x", "linear": "weight"}
"""The one operand of each op that may be narrow. A table is, as it is often a head's weight too."""


def read_constant(op: Op, parameter: str, constant: Constant) -> Array:
    if NARROW.get(op.type) != parameter:
        return materialize(constant)
    if constant.type.dtype == "float16":
        return shared(("narrow", constant.key), partial(_halves, constant))
    if constant.type.dtype == "float32" and op.type == "linear":
        return shared(("narrow", constant.key), partial(_upper_halves, constant))
    return materialize(constant)


def widened(weight: Array) -> Array:
    if weight.dtype == BFLOAT16:
        return (weight.astype(np.uint32) << 16).view(np.float32)
    return widen(weight) if weight.dtype == np.float16 else weight


def for_numpy(plan: Plan) -> Plan:
    """Makes NumPy's handlers widen a weight at each call, so that no wide copy is kept."""
    return replace(plan, steps=tuple(map(_widening, plan.steps)))


def _widening(step: Step) -> Step:
    if step.handler is None or NARROW.get(step.op.type) != "weight":
        return step
    function = partial(_call_widened, step.handler.function)
    return replace(step, handler=replace(step.handler, function=function))


def _call_widened(function: Callable[..., Any], weight: Array, **others: Any) -> Any:
    return function(weight=widened(weight), **others)


def _halves(constant: Constant) -> Array:
    return np.ascontiguousarray(constant.read(), np.float16)


def _upper_halves(constant: Constant) -> Array:
    """An fp32 weight from a bfloat16 checkpoint loses nothing by this. Any other is left whole."""
    whole = materialize(constant)
    halves = np.ascontiguousarray(whole).reshape(-1).view(BFLOAT16)
    return whole if halves[::2].any() else halves[1::2].reshape(whole.shape).copy()
