"""Runs two forms of a function side by side, and keeps each op's score.

The candidate runs twice. Once it runs freely, which gives the accumulated error. And once each of
its values is swapped for the reference's as soon as it is scored, which gives each op's own error.

Memory holds the live values and states three times over, one op's weights, and at most 256 MiB of
weights that are kept between calls.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlprogram.analysis.dataflow import MASKED, reading
from mlprogram.comparison.pairing import pair_values, weights
from mlprogram.comparison.stepping import Stepper, Values, detached
from mlprogram.differences import Comparison
from mlprogram.engines.numpy.state import BufferState
from mlprogram.errors import InputError
from mlprogram.findings import OpDifference
from mlprogram.reader.program import Op
from mlprogram.types import Array

Call = Mapping[str, Any]

_BLOCK = 2**16


@dataclass(slots=True)
class _Tally:
    """Sums of squares over all calls. Integers and booleans count as right or wrong."""

    noise: float = 0.0
    signal: float = 0.0

    @property
    def error(self) -> float:
        if not self.noise < math.inf:
            return math.inf
        return math.sqrt(self.noise / self.signal) if self.signal else float(self.noise > 0)

    def add(self, found: Array, expected: Array, *, is_masked: bool = False) -> None:
        if found.shape != expected.shape:
            self.noise = math.inf
        elif expected.dtype.kind != "f":
            self.noise += np.count_nonzero(found != expected)
            self.signal += expected.size
        else:
            found, expected = found.reshape(-1), expected.reshape(-1)
            for start in range(0, found.size, _BLOCK):
                part = slice(start, start + _BLOCK)
                self._add_block(found[part], expected[part], is_masked)

    def _add_block(self, found: Array, expected: Array, is_masked: bool) -> None:
        gap = found - expected
        noise, signal = float(gap @ gap), float(expected @ expected)
        if is_masked or not (math.isfinite(noise) and 1e-20 < signal < math.inf):
            same = (found == expected) | (np.isnan(found) & np.isnan(expected))
            ignored = same & ~np.isfinite(expected)
            if is_masked:
                ignored |= (found <= MASKED) & (expected <= MASKED)
            wide = expected[~ignored].astype(np.float64)
            gap = found[~ignored] - wide
            noise, signal = float(gap @ gap), float(wide @ wide)
        self.noise += noise
        self.signal += signal


class Lockstep:
    """One function in two forms. `label` names the candidate's package in the result."""

    def __init__(self, reference: Stepper, candidate: Stepper, label: str) -> None:
        self.reference, self.candidate = reference, candidate
        self._site = f"{label}:{candidate.function}"
        with reading(candidate.path, candidate.function):
            twins = pair_values(reference.flow, candidate.flow)
        # A state is not scored whole: the ops that compute it and that read from it are.
        self._twins = {
            name: twin
            for name, twin in twins.items()
            if twin.candidate_op and not candidate.is_state_op(twin.candidate_op)
        }
        self._outputs = {
            name: theirs
            for name in candidate.signature.outputs
            if (theirs := twins[name].name if name in twins else name)
            in reference.signature.outputs
        }
        if not self._outputs:
            raise InputError(
                f"{candidate.path}: expected another form of {reference.path}, with the outputs "
                f"{', '.join(reference.signature.outputs)}; "
                f"found {', '.join(candidate.signature.outputs)}."
            )
        self._own: dict[Op, _Tally] = defaultdict(_Tally)
        self._accumulated: dict[Op, _Tally] = defaultdict(_Tally)
        self._final: dict[str, _Tally] = defaultdict(_Tally)

    def predict(
        self, inputs: tuple[Call, Call], states: tuple[BufferState, BufferState]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """One call. Each pair has the reference's first, and then the candidate's."""
        with np.errstate(all="ignore"):
            truth = self.reference.begin(inputs[0], states[0])
            free = self.candidate.begin(inputs[1], states[1])
            held = {
                name: np.copy(
                    truth[name] if name in truth and truth[name].shape == value.shape else value
                )
                for name, value in free.items()
            }
            self._run(truth, free, held)
            expected = self.reference.end(truth, states[0])
            found = self.candidate.end(free, states[1])
            for name, theirs in self._outputs.items():
                if _is_numeric(free.get(name)) and _is_numeric(truth.get(theirs)):
                    self._final[name].add(free[name], truth[theirs])
        return expected, found

    def _run(self, truth: Values, free: Values, held: Values) -> None:
        wanted: dict[str, list[str]] = defaultdict(list)
        for name, twin in self._twins.items():
            wanted[twin.name].append(name)
        ready = {ours: np.copy(truth[name]) for name in truth for ours in wanted.get(name, ())}
        coming = self._reference_values(truth)
        for op in self.candidate.ops:
            self.candidate.step(op, free, held)
            for name in (output.name for output in op.outputs if output.name in self._twins):
                while name not in ready:
                    theirs, value = next(coming)
                    buffers = [truth[state] for state in self.reference.signature.states]
                    ready.update((each, detached(value, *buffers)) for each in wanted[theirs])
                self._score(name, ready.pop(name), free, held)
            self.candidate.forget(op, free, held)
        for _ in coming:
            pass

    def _reference_values(self, truth: Values) -> Iterator[tuple[str, Any]]:
        for op in self.reference.ops:
            self.reference.step(op, truth)
            yield from ((output.name, truth[output.name]) for output in op.outputs)
            self.reference.forget(op, truth)

    def _score(self, name: str, expected: Any, free: Values, held: Values) -> None:
        op = self._twins[name].candidate_op
        if op and _is_numeric(expected) and _is_numeric(held[name]):
            is_masked = name in self.candidate.flow.softmax_inputs
            self._own[op].add(held[name], expected, is_masked=is_masked)
            self._accumulated[op].add(free[name], expected, is_masked=is_masked)
            if held[name].shape == expected.shape:
                # An op that cannot bear the rounding of its operands is then the one to blame.
                given = expected.astype(held[name].dtype, copy=False)
                held[name] = self.candidate.as_held(name, given)

    def result(self) -> Comparison:
        """Over all the calls so far."""
        theirs = {twin.candidate_op: twin.reference_op for twin in self._twins.values()}
        first, second = self.reference.flow, self.candidate.flow
        scored = [op for op in self.candidate.ops if op in self._own]
        ops = [
            OpDifference(
                where=f"{self._site}:{self.candidate.flow.name_of(op)}",
                layer=first.layers.get(theirs[op] or op) or second.layers.get(op),
                type=op.type,
                position=position,
                own_error=self._own[op].error,
                accumulated_error=self._accumulated[op].error,
                weights=weights(theirs[op] or op, first),
            )
            for position, op in enumerate(scored)
        ]
        unpaired = (
            op
            for op in self.candidate.ops
            if op not in self._own and not self.candidate.is_state_op(op)
        )
        return Comparison(
            ops=tuple(ops),
            outputs={f"{self._site}:{name}": each.error for name, each in self._final.items()},
            unpaired=tuple(f"{self._site}:{self.candidate.flow.name_of(op)}" for op in unpaired),
        )


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
