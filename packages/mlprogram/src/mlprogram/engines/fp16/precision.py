"""Values that stay finite and are ruined all the same, by rounding or by a narrowing cast.

Rounding is no fault in itself, so each check asks what the value is used for.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from mlprogram import faults, ops
from mlprogram.analysis.dataflow import MASKED, MOVES, Dataflow
from mlprogram.dtypes import round_to_fp16
from mlprogram.reader.program import Op
from mlprogram.trace import Occurrence
from mlprogram.types import Array

ANGLE_LIMIT = 512.0
"""From here fp16 is off by up to 0.25 radians: twice the worst of the Neural Engine's own sine."""
COARSE_SCORE = 1024.0
"""From here fp16 counts in whole steps, and one step changes a softmax's weight by 2.7 times."""
COUNT_LIMIT = 2048.0
TINY = 2.0**-20
"""Below this, fp16 has at most four bits left."""

_LEAST_SHARE = 0.01  # of the angles: one outlier in a waveform does not ruin it
_CLOSE = 4.0  # a score that is further below the best has under 2% of its weight
_VISIBLE = 2.0**-10
_RUINED = 0.05
_COPIES = MOVES | {"cast"}
_COUNTING = _COPIES | {"add", "clip", "maximum", "minimum", "mul", "select", "sub"}
_ORDERINGS = ("greater", "greater_equal", "less", "less_equal")
_INTEGERS = ("int8", "uint8", "int16", "uint16", "int32")

Blamed = tuple[str, Occurrence]
"""A fault, with the name of the value that it ruined."""


class Precision:
    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        self._angles = _feeding(flow, lambda op: op.type in ("cos", "sin", "tan"), _COPIES)
        self._counts = _feeding(flow, self._needs_whole_numbers, _COUNTING)
        self._tiny: dict[str, Array] = {}  # as they were before rounding

    def start_call(self) -> None:
        self._tiny.clear()

    def rounded(self, name: str, exact: Array, peak: float) -> Iterator[Blamed]:
        """Look at a finite value that is about to be rounded. `peak` is its largest magnitude."""
        if 0 < peak < TINY:
            self._tiny[name] = exact.copy()
        else:
            self._tiny.pop(name, None)  # in a loop, a name is given many values
        if name in self._angles and peak and np.mean(np.abs(exact) >= ANGLE_LIMIT) >= _LEAST_SHARE:
            yield name, Occurrence(faults.COARSE_ANGLE, f"{peak:g} radians", "below 512", peak)
        if name in self._counts and peak > COUNT_LIMIT and (exact == np.rint(exact)).all():
            lost = exact[round_to_fp16(exact) != exact]
            if lost.size:
                found = f"{lost[0]:.0f} became {round_to_fp16(lost)[0]:.0f}"
                yield name, Occurrence(faults.LOST_INTEGER, found, "at most 2048", lost.size)

    def used(
        self, op: Op, index: int, arguments: Mapping[str, Any], result: Array
    ) -> Iterator[Blamed]:
        """If an operand was all but rounded away, work the op out again with what it had been."""
        if not self._tiny or op.blocks:
            return
        for parameter, (name, *others) in op.inputs.items():
            is_tensor = not others and isinstance(arguments.get(parameter), np.ndarray)
            if not (is_tensor and isinstance(name, str) and name in self._tiny):
                continue
            context = ops.Context(op, self._flow.function.opset)
            given = {**arguments, parameter: self._tiny[name]}
            true = ops.HANDLERS[op.type].run(given, context)[index]
            size = float(np.abs(true).max(initial=0))
            error = float(np.abs(true - result).max(initial=0))
            if size >= _VISIBLE and _RUINED * size < error < np.inf:  # infinity is another fault
                found = f"at most {np.abs(self._tiny[name]).max():.3g}"
                yield name, Occurrence(faults.UNDERFLOW, found, "above 1e-6", error / size)

    def _needs_whole_numbers(self, op: Op) -> bool:
        if op.type == "cast":
            return op.outputs[0].type.dtype in _INTEGERS
        if op.type in _ORDERINGS:  # positions against positions, and not a value against a bound
            sides = (op.inputs[side][0] for side in "xy")
            return not any(
                self._flow.is_constant(s) and not self._flow.type(s).shape for s in sides
            )
        return op.type in ("equal", "floor_div", "mod", "not_equal")


def coarse_scores(scores: Array, axis: int) -> Iterator[Occurrence]:
    """Rows of a softmax whose best score is coarse, and has a rival that rounding may have
    moved."""
    best = scores.max(axis, keepdims=True)
    is_coarse = (np.abs(best) >= COARSE_SCORE) & (best > MASKED) & np.isfinite(best)
    if is_coarse.any():
        step = np.spacing(np.abs(best).astype(np.float16)).astype(np.float32)
        has_rival = (scores >= best - step - _CLOSE).sum(axis, keepdims=True) > 1
        if (ruined := best[is_coarse & has_rival]).size:
            worst = float(np.abs(ruined).max())
            found = f"{worst:g} in {ruined.size} of {best.size} rows"
            yield Occurrence(faults.COARSE_SCORES, found, "below 1024", worst)


def wrapped(op: Op, x: Array) -> Iterator[Occurrence]:
    """A cast to an integer type that cannot hold a finite value."""
    if (dtype := op.outputs[0].type.dtype) in _INTEGERS and x.dtype.kind != "b":
        limits, values = np.iinfo(dtype), np.trunc(x[np.isfinite(x)], dtype=np.float64)
        if (outside := values[(values < limits.min) | (values > limits.max)]).size:
            worst = float(outside[np.abs(outside).argmax()])
            expected = f"{limits.min} to {limits.max}, for {dtype}"
            yield Occurrence(faults.CAST_OVERFLOW, f"{worst:.0f}", expected, abs(worst))


def _feeding(flow: Dataflow, is_user: Callable[[Op], bool], through: Collection[str]) -> set[str]:
    """The values that reach a user by way of these ops alone."""
    names: set[str] = set()
    for op in reversed(flow.ops):
        if is_user(op) or (op.type in through and any(each.name in names for each in op.outputs)):
            operands = (each for key in op.inputs if key != "cond" for each in op.inputs[key])
            names.update(each for each in operands if isinstance(each, str))
    return names
