"""A function that runs on tapes where it can, and in NumPy where it cannot."""

import logging
from collections.abc import Hashable
from contextlib import suppress
from ctypes import CDLL
from functools import cached_property
from typing import Any

import numpy as np

from mlprogram import ops
from mlprogram.engines.native import weights
from mlprogram.engines.native.kernels import thread_count
from mlprogram.engines.native.state import HalfState
from mlprogram.engines.native.tape.player import Tape
from mlprogram.engines.native.tape.recorder import record
from mlprogram.engines.numpy.features import caller_outputs, program_inputs
from mlprogram.engines.numpy.model import Excerpt, NumpyModel
from mlprogram.engines.numpy.plan import Plan, make_plan
from mlprogram.engines.numpy.rounding import round_quickly
from mlprogram.errors import InputError
from mlprogram.reader.mlpackage.package import Package
from mlprogram.types import Array

_MOST_TAPES = 64  # of one function; the least recently used goes
_REFUSALS = (InputError, *ops.FAILURES)

_log = logging.getLogger(__name__)


class NativeModel(NumpyModel):
    engine = "native"

    def __init__(self, package: Package | Excerpt, function: str, kernels: CDLL) -> None:
        self._kernels, self._threads = kernels, thread_count()
        super().__init__(package, function)
        self._files = weights.mapped_files(self._plan)
        self._tapes: dict[Hashable, Tape | None] = {}

    def make_plan(self) -> Plan:
        return weights.for_numpy(make_plan(self.program, str(self.path), weights.read_constant))

    def make_state(self) -> Any:
        return HalfState(self, self._kernels)

    @cached_property
    def _numpy_plan(self) -> Plan:
        """For a function that no tape can hold. Its weights are widened once, not at each call."""
        return super().make_plan()

    def _predict(self, inputs: dict[str, Any], state: Any) -> dict[str, Any]:
        for file in self._files:
            file.check_mapped()
        try:
            outputs = self._play(inputs, state)
        except _REFUSALS as error:
            outputs = super()._predict(inputs, state and state.for_numpy())
            _log.debug("%s: NumPy ran a call that the kernels refused: %s", self.path, error)
        return outputs or self.run_plan(self._numpy_plan, inputs, state and state.for_numpy())

    def _play(self, inputs: dict[str, Any], state: HalfState | None) -> dict[str, Any] | None:
        with np.errstate(all="ignore"):
            values = program_inputs(self.program, self.signature, inputs, _round_on_tape)
            if not (tape := self._tape(values, rounds=True)):
                return None
            with tape.playing(values, state.for_kernels() if state else {}) as results:
                named = dict(zip(self.program.body.outputs, results, strict=True))
                return caller_outputs(self.signature, named, _round_on_tape)

    def evaluate(self, values: dict[str, Any], buffers: dict[str, Array]) -> list[Any]:
        for file in self._files:
            file.check_mapped()
        if not buffers:
            with suppress(*_REFUSALS), np.errstate(all="ignore"):
                if tape := self._tape(values, rounds=False):
                    with tape.playing(values, {}) as results:
                        return results
        return super().evaluate(values, buffers)

    def _tape(self, values: dict[str, Any], *, rounds: bool) -> Tape | None:
        """None for a function that no tape can hold."""
        key = rounds, *(getattr(each, "shape", None) for each in values.values())
        try:
            tape = self._tapes.pop(key)
        except KeyError:
            try:
                signature = self.signature if rounds else None
                recording = record(self._plan, self.program, values, signature)
                tape = Tape(recording, self._kernels, self._threads)
            except NotImplementedError:
                tape = None
        self._tapes[key] = tape
        for old in list(self._tapes)[:-_MOST_TAPES]:
            self._tapes.pop(old, None)
        return tape


def _round_on_tape(values: Array) -> Array:
    """A tape rounds fp32 features itself, and changes no input. A view spares them a copy."""
    return values.view() if values.dtype == np.float32 else round_quickly(values)
