"""Runs a function in fp32, to learn how large its values really are.

An fp16 trace cannot tell: all that follows its first overflow is wrong.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mlprogram.analysis.dataflow import MASKED, SLICES, Dataflow
from mlprogram.engines.fp16.model import Fp16Model
from mlprogram.engines.fp16.partial_sums import PRODUCT_LIMIT, PartialSums, is_limited_product
from mlprogram.engines.fp16.watcher import SLICE_LIMIT, starts_inside_last_axis
from mlprogram.engines.numpy.model import Excerpt, NumpyModel
from mlprogram.engines.numpy.plan import Plan, defer_weights, make_plan
from mlprogram.engines.numpy.rounding import FP16_MAX
from mlprogram.findings import LEAST_HEADROOM
from mlprogram.reader.program import Op
from mlprogram.types import Array, Shape

HEADROOM = 2.0**LEAST_HEADROOM
"""How many times larger a value must be free to grow, on inputs that were not seen."""


@dataclass
class Scores:
    """What a softmax was given. `top` is the magnitude of a row's best score, at its greatest."""

    top: float = 0.0
    has_masked_row: bool = False


@dataclass
class Survey:
    """By name. A peak is the largest finite magnitude, and counts a product's partial sums."""

    peaks: dict[str, float] = field(default_factory=dict)
    limits: dict[str, float] = field(default_factory=dict)
    shapes: dict[str, Shape] = field(default_factory=dict)
    scores: dict[Op, Scores] = field(default_factory=dict)

    def peak(self, name: object) -> float:
        return self.peaks.get(name, 0.0) if isinstance(name, str) else 0.0

    def load(self, name: str) -> float:
        """The peak as a share of what the value may reach."""
        return self.peak(name) / self.limits.get(name, FP16_MAX)


class LeanFp16Model(Fp16Model):
    def make_plan(self) -> Plan:
        return make_plan(self.program, str(self.path), defer_weights)


class Surveyor(NumpyModel):
    def __init__(self, source: Excerpt) -> None:
        super().__init__(source, source.program.name)
        self.survey = Survey()
        self._flow = flow = Dataflow(self.program)
        self._sums = {op: PartialSums(op, flow) for op in flow.ops if is_limited_product(op, flow)}
        self._inputs = {each.name for each in self.program.body.inputs}

    def make_plan(self) -> Plan:
        return make_plan(self.program, str(self.path), defer_weights)

    def finish_op(self, op: Op, arguments: dict[str, Any], results: list[Any]) -> list[Any]:
        survey = self.survey
        for parameter, (name, *others) in op.inputs.items():
            if not others and (name in self._inputs or self._is_state(name)):
                self._note(str(name), arguments.get(parameter))
        for index, (output, result) in enumerate(zip(op.outputs, results, strict=True)):
            peak = self._note(output.name, result, is_product=op in self._sums)
            if op in self._sums:
                reached = self._sums[op].reach(arguments, peak)
                survey.peaks[output.name] = max(survey.peak(output.name), reached)
                survey.limits[output.name] = PRODUCT_LIMIT
            elif op.type in SLICES and starts_inside_last_axis(op, index, arguments):
                survey.limits[output.name] = SLICE_LIMIT
        if op.type == "softmax":
            best = arguments["x"].max(arguments.get("axis", -1))
            scores = survey.scores.setdefault(op, Scores())
            scores.top = max(scores.top, _peak(best[best > MASKED]))
            scores.has_masked_row |= bool((best <= MASKED).any())
        return results

    def _is_state(self, name: Any) -> bool:
        source = self._flow.producer(name)
        return source is not None and source.type == "read_state"

    def _note(self, name: str, value: Any, *, is_product: bool = False) -> float:
        if not (isinstance(value, np.ndarray) and value.dtype.kind == "f"):
            return 0.0
        may_fall = name in self._flow.softmax_inputs and not is_product
        peak = _peak(np.maximum(value, 0) if may_fall else value)
        self.survey.peaks[name] = max(self.survey.peak(name), peak)
        self.survey.shapes.setdefault(name, value.shape)
        return peak


def _peak(values: Array) -> float:
    peak = float(np.maximum(values.max(initial=0), -values.min(initial=0)))
    return peak if np.isfinite(peak) else _peak(values[np.isfinite(values)])
