"""Watches each fp16 op for the known faults, and writes what it sees to a `Trace`.

A fault is laid on the op where it arises, not on those that inherit its infinities.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mlprogram import faults
from mlprogram.analysis.dataflow import SLICES, Dataflow
from mlprogram.dtypes import round_to_fp16
from mlprogram.engines.fp16.partial_sums import PRODUCT_LIMIT, PartialSums, is_limited_product
from mlprogram.engines.fp16.precision import Precision, coarse_scores, wrapped
from mlprogram.engines.numpy.rounding import FP16_MAX, FP16_OVERFLOW
from mlprogram.reader.program import Op
from mlprogram.trace import Gauge, Occurrence, Site, Trace
from mlprogram.types import Array

SLICE_LIMIT = 4094.0
SOFTPLUS_LIMIT = 10.4
LOG_SUM_EXP_RANGE = (math.log(2.0**-25), math.log(FP16_MAX))
"""The logs of the sums that neither vanish nor overflow."""

_DIVISORS = {"real_div": "y", "floor_div": "y", "pow": "x"}


class Watcher:
    def __init__(self, flow: Dataflow, trace: Trace, site: Site) -> None:
        self._trace = trace
        self._site = site
        self._products = {
            op: PartialSums(op, flow) for op in flow.ops if is_limited_product(op, flow)
        }
        self._masked = flow.softmax_inputs - {op.outputs[0].name for op in self._products}
        self._precision = Precision(flow)
        self._met_nan = False
        self._inputs = [
            each.name
            for each in flow.function.body.inputs
            if each.type.kind == "tensor" and each.type.dtype == "float16"
        ]
        gauges = {name: Gauge(name, "input", None, FP16_MAX) for name in self._inputs}
        for op in flow.ops:
            limit = PRODUCT_LIMIT if op in self._products else FP16_MAX
            gauge = Gauge(flow.name_of(op), op.type, flow.layers.get(op), limit)
            gauges.update((output.name, gauge) for output in op.outputs)
        self._gauges = trace._gauges_for(site, gauges)

    def given(self, inputs: Mapping[str, Array]) -> None:
        """Look at a call's inputs, before they are rounded."""
        self._met_nan = False
        self._precision.start_call()
        for name in self._inputs:
            if name in inputs:
                peak = self._finite_peak(name, values := np.asarray(inputs[name], np.float64))
                self._note_peak(name, peak)
                if peak >= FP16_OVERFLOW:
                    self._record(name, _overflow(peak))
                else:
                    for blamed in self._precision.rounded(name, values, peak):
                        self._record(*blamed)
                if np.isnan(inputs[name]).any():
                    self._record(name, Occurrence(faults.HIDDEN_NAN, "NaN in an input"))

    def moved(self, op: Op, index: int, arguments: Mapping[str, Any], result: Array) -> None:
        """Look at one result of an op that computes nothing."""
        if op.type in SLICES and starts_inside_last_axis(op, index, arguments):
            name = op.outputs[index].name
            if (peak := self._finite_peak(name, result)) > SLICE_LIMIT:
                occurrence = Occurrence(faults.SLICE_OVERFLOW, f"{peak:g}", "at most 4094", peak)
                self._record(name, occurrence)

    def cast(self, op: Op, x: Array) -> None:
        """Look at a cast to any other type than fp16."""
        for occurrence in wrapped(op, np.asarray(x)):
            self._record(op.outputs[0].name, occurrence)

    def computed(
        self, op: Op, index: int, arguments: Mapping[str, Any], exact: Array, peak: float
    ) -> None:
        """Look at one result before it is rounded. `peak` is its largest magnitude, or NaN."""
        name = op.outputs[index].name
        occurrences = list(_out_of_range(op, arguments, exact))
        if not peak < FP16_OVERFLOW:
            peak = self._finite_peak(name, exact)
            # A NaN in a weight, or one that arose in fp32, is first seen where it comes in.
            occurrences += _not_finite(op, arguments, exact, is_entry=not self._met_nan)
        else:
            used = self._precision.used(op, index, arguments, exact)
            for blamed in (*used, *self._precision.rounded(name, exact, peak)):
                self._record(*blamed)
            if name in self._masked:
                peak = float(exact.max(initial=0))
        if op in self._products:
            if (reached := self._products[op].reach(arguments, peak)) >= PRODUCT_LIMIT:
                found = f"{reached:g}" + (" in a partial sum" if reached > peak else "")
                occurrences.append(
                    Occurrence(faults.PRODUCT_OVERFLOW, found, "below 32768", reached)
                )
                peak = reached
        elif peak >= FP16_OVERFLOW and not occurrences:
            occurrences.append(_overflow(peak))
        self._note_peak(name, peak)
        for occurrence in occurrences:
            self._record(name, occurrence)

    def _finite_peak(self, name: str, values: Array) -> float:
        """The largest finite magnitude. A masked score may fall as far as it likes."""
        high = max(_greatest(values), 0.0)
        return high if name in self._masked else max(high, -_least(values))

    def _note_peak(self, name: str, peak: float) -> None:
        gauge = self._gauges[name]
        if gauge.peak is None or peak > gauge.peak:
            gauge.peak = peak

    def _record(self, name: str, occurrence: Occurrence) -> None:
        self._met_nan |= occurrence.rule is faults.HIDDEN_NAN
        self._trace._record(self._site, self._gauges[name], occurrence)


def _overflow(peak: float) -> Occurrence:
    return Occurrence(faults.OVERFLOW, f"{peak:g}", "at most 65504", peak)


def _out_of_range(op: Op, arguments: Mapping[str, Any], exact: Array) -> Iterator[Occurrence]:
    """Faults of ops whose true result fits fp16 well."""
    if op.type == "softmax":
        yield from coarse_scores(arguments["x"], arguments.get("axis", -1))
    elif op.type == "softplus":
        if (high := _greatest(arguments["x"])) > SOFTPLUS_LIMIT:
            yield Occurrence(faults.SOFTPLUS_RANGE, f"an input of {high:g}", "at most 10.4", high)
    elif op.type == "reduce_log_sum_exp":
        least, most = LOG_SUM_EXP_RANGE
        low, high = _least(exact), _greatest(exact)
        if high > most or low < least:
            worst = high if high > most else low
            expected = f"between {least:.2f} and {most:.2f}"
            yield Occurrence(
                faults.LOG_SUM_EXP_RANGE, f"a result of {worst:g}", expected, abs(worst)
            )
    elif op.type == "log" and (zeros := _zeros(arguments["x"], arguments)):
        yield Occurrence(faults.LOG_OF_ZERO, f"0 in {zeros} of {exact.size} values", size=zeros)
    elif op.type in ("rsqrt", "inverse") and (zeros := _zeros(arguments["x"], arguments)):
        yield Occurrence(
            faults.DIVISION_BY_ZERO, f"0 in {zeros} of {exact.size} values", size=zeros
        )


def _not_finite(
    op: Op, arguments: Mapping[str, Any], exact: Array, *, is_entry: bool
) -> Iterator[Occurrence]:
    """Faults of an op that gave NaN or infinity even in fp32, unless it was handed them."""
    operands = [
        each
        for value in arguments.values()
        for each in (value if isinstance(value, tuple) else (value,))
        if isinstance(each, np.ndarray) and each.dtype.kind == "f"
    ]
    nans, infinite = (int(np.count_nonzero(test(exact))) for test in (np.isnan, np.isinf))
    if nans and (is_entry or not any(np.isnan(each).any() for each in operands)):
        yield Occurrence(faults.HIDDEN_NAN, f"NaN in {nans} of {exact.size} values", size=nans)
    if not infinite or op.type in ("log", "rsqrt", "inverse"):
        return
    found = f"0 in {infinite} of {exact.size} values"
    if op.type == "reduce_log_sum" and exact.min() < 0:
        yield Occurrence(faults.LOG_OF_ZERO, found, size=infinite)
    elif op.type in _DIVISORS and not arguments[_DIVISORS[op.type]].all():
        yield Occurrence(faults.DIVISION_BY_ZERO, found, size=infinite)
    elif all(np.isfinite(each).all() for each in operands):
        yield _overflow(math.inf)
    elif op.type in ("conv", "linear") and np.isinf(arguments["weight"]).any():
        yield Occurrence(faults.OVERFLOW, "an infinite weight", "at most 65504", math.inf)


def _greatest(values: Array) -> float:
    """Among the finite values. The plain maximum is tried first, being much the faster."""
    high = float(values.max(initial=-math.inf))
    return high if high < math.inf else _greatest(values[np.isfinite(values)])


def _least(values: Array) -> float:
    low = float(values.min(initial=math.inf))
    return low if low > -math.inf else _least(values[np.isfinite(values)])


def _zeros(x: Array, arguments: Mapping[str, Any]) -> int:
    """How many values are zero once the op's epsilon, in fp16, is added."""
    epsilon = round_to_fp16(np.asarray(arguments.get("epsilon", 0), np.float32))
    return int(np.count_nonzero(x == -epsilon))


def starts_inside_last_axis(op: Op, index: int, arguments: Mapping[str, Any]) -> bool:
    x = arguments["x"]
    if op.type == "split":
        return index > 0 and arguments["axis"] % x.ndim == x.ndim - 1
    if len(arguments["begin"]) < x.ndim or (arguments.get("begin_mask") or [False])[-1]:
        return False
    start = arguments["begin"][-1]
    return bool(start > 0 or -x.shape[-1] < start < 0)
