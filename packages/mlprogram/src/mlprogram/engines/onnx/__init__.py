"""The `onnx` engine: the interpreter's results, from kernels in C or from ONNX Runtime.

With the `kernels`, a function is recorded as a `tape` for each set of input shapes, and a call
plays that. Without them, or where shapes depend on values, the interpreter runs it in `segments` of
ONNX Runtime. A call that either refuses is repeated in NumPy, so all refuse in the same words.
"""

import logging
from collections.abc import Hashable
from functools import cached_property
from typing import Any

import numpy as np

from mlprogram import ops
from mlprogram.engines.numpy.features import caller_outputs, program_inputs
from mlprogram.engines.numpy.model import NumpyModel
from mlprogram.engines.numpy.plan import Plan, Step, make_plan
from mlprogram.engines.numpy.rounding import round_quickly
from mlprogram.engines.onnx import kernels, runtime, segments, weights
from mlprogram.engines.onnx.runtime import SessionError
from mlprogram.engines.onnx.state import HalfState
from mlprogram.engines.onnx.tape import Tape, record
from mlprogram.errors import InputError, UnsupportedError
from mlprogram.reader.mlpackage.package import Package
from mlprogram.types import Array

_MOST_TAPES = 64  # of one function; the least recently used goes
_REFUSALS = (*ops.FAILURES, SessionError)

_log = logging.getLogger(__name__)


class OnnxModel(NumpyModel):
    engine = "onnx"

    def __init__(self, package: Package, function: str) -> None:
        if not runtime.is_available():
            raise UnsupportedError(
                "The onnx engine needs ONNX Runtime. "
                'Run `pip install onnxruntime`, or use the engine "numpy".'
            )
        self._kernels, self._threads = kernels.library(), runtime.thread_count()
        super().__init__(package, function)
        self._files = weights.mapped_files(self._plan)
        self._tapes: dict[Hashable, Tape | None] = {}
        if not self._kernels:
            self._fused  # noqa: B018  (at load, as it takes longer than a call)

    def make_plan(self) -> Plan:
        if not self._kernels:
            return super().make_plan()
        return weights.for_numpy(make_plan(self.program, str(self.path), weights.read_constant))

    def make_state(self) -> Any:
        return HalfState(self, self._kernels) if self._kernels else super().make_state()

    @cached_property
    def _fused(self) -> Plan:
        plan = super().make_plan() if self._kernels else self._plan
        try:
            return segments.fuse(plan, self.program)
        except SessionError as error:
            _log.warning("%s runs in NumPy, as ONNX Runtime cannot load it: %s", self.path, error)
            return plan

    def _predict(self, inputs: dict[str, Any], state: Any) -> dict[str, Any]:
        for file in self._files:
            file.check_mapped()
        try:
            outputs = self._play(inputs, state) if self._kernels else None
            return outputs or self.run_plan(self._fused, inputs, _for_numpy(state))
        except (InputError, *_REFUSALS) as error:
            reason = str(error)
        outputs = super()._predict(inputs, _for_numpy(state))
        _log.info("%s: a call ran in NumPy, as the onnx engine refused it: %s", self.path, reason)
        return outputs

    def _play(self, inputs: dict[str, Any], state: HalfState | None) -> dict[str, Any] | None:
        with np.errstate(all="ignore"):
            values = program_inputs(self.program, self.signature, inputs, _round_on_tape)
            if not (tape := self._tape(values, rounds=True)):
                return None
            with tape.playing(values, state.for_kernels() if state else {}) as results:
                named = dict(zip(self.program.body.outputs, results, strict=True))
                return caller_outputs(self.signature, named, _round_on_tape)

    def evaluate(
        self, values: dict[str, Any], buffers: dict[str, Array], plan: Plan | None = None
    ) -> list[Any]:
        for file in self._files:
            file.check_mapped()
        try:
            if self._kernels and not (buffers or plan):
                with np.errstate(all="ignore"):
                    if tape := self._tape(values, rounds=False):
                        with tape.playing(values, {}) as results:
                            return results
            return super().evaluate(values, buffers, plan or self._fused)
        except (InputError, *_REFUSALS):
            return super().evaluate(values, buffers)

    def _tape(self, values: dict[str, Any], *, rounds: bool) -> Tape | None:
        """None for a function that no tape can hold."""
        assert self._kernels
        key = rounds, *(getattr(each, "shape", None) for each in values.values())
        try:
            tape = self._tapes.pop(key)
        except KeyError:
            try:
                signature = self.signature if rounds else None
                recording = record(self._plan, self.program, values, signature, self._elsewhere)
                tape = Tape(recording, self._kernels, self._threads)
            except NotImplementedError:
                tape = None
        self._tapes[key] = tape
        for old in list(self._tapes)[:-_MOST_TAPES]:
            self._tapes.pop(old, None)
        return tape

    def _elsewhere(self, step: Step) -> Step:
        """How to run a step that has no kernel. NumPy's convolutions are slow."""
        if step.op.type != "conv":
            return step
        return segments.alone(weights.widened(step), self.program)


def _for_numpy(state: Any) -> Any:
    return state.for_numpy() if isinstance(state, HalfState) else state


def _round_on_tape(values: Array) -> Array:
    """A tape rounds fp32 features itself, and changes no input. A view spares them a copy."""
    return values.view() if values.dtype == np.float32 else round_quickly(values)
