"""The `numpy` engine: the reference. It computes in fp32, and rounds fp16 states and features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mlprogram import ops
from mlprogram.engines.base import Model
from mlprogram.engines.numpy.constants import materialize
from mlprogram.engines.numpy.features import Round, caller_outputs, program_inputs
from mlprogram.engines.numpy.plan import Operand, Plan, Step, make_plan
from mlprogram.engines.numpy.rounding import round_quickly
from mlprogram.engines.numpy.state import BufferState
from mlprogram.errors import InputError, UnsupportedError, damaged
from mlprogram.ops.slicing import check_fit, slice_index
from mlprogram.reader.mlpackage.package import Package
from mlprogram.reader.program import Function, Op
from mlprogram.reader.signature import Description
from mlprogram.types import Array

MOST_LOOP_STEPS = 1_000_000
"""In one call, all loops together. Not every endless loop can be told from a long one."""


@dataclass(frozen=True)
class Excerpt:
    """What an engine needs of a package, for a function that is in memory."""

    path: Path
    description: Description
    program: Function

    def function(self, name: str) -> Function:
        return self.program


class NumpyModel(Model):
    engine = "numpy"
    round: Round = staticmethod(round_quickly)

    def __init__(self, package: Package | Excerpt, function: str) -> None:
        super().__init__(package.path, function, package.description.functions[function])
        self.program = package.function(function)
        self._plan = self.make_plan()

    def make_plan(self) -> Plan:
        return make_plan(self.program, str(self.path))

    def make_state(self) -> BufferState:
        return BufferState(self)

    def finish_op(self, op: Op, arguments: dict[str, Any], results: list[Any]) -> list[Any]:
        """What an op's results become. An engine that models a device's arithmetic overrides it."""
        return results

    def _predict(self, inputs: dict[str, Any], state: BufferState | None) -> dict[str, Any]:
        return self.run_plan(self._plan, inputs, state)

    def run_plan(
        self, plan: Plan, inputs: dict[str, Any], state: BufferState | None
    ) -> dict[str, Any]:
        """Run on checked inputs. Whatever stops the call, the state is put back as it was."""
        call = _Call(self, state.buffers if state else {})
        try:
            with np.errstate(all="ignore"):
                return call.predict(plan, inputs)
        except BaseException:
            call.roll_back()
            raise

    def evaluate(self, values: dict[str, Any], buffers: dict[str, Array]) -> list[Any]:
        """Run on values as the engine holds them, with no check or rounding at either end."""
        call = _Call(self, buffers)
        call.values.update(values)
        with np.errstate(all="ignore"):
            return call.run(self._plan)


class _Call:
    """One prediction: its live values, and a journal that can undo its writes to the state."""

    def __init__(self, model: NumpyModel, buffers: dict[str, Array]) -> None:
        self.values: dict[str, Any] = {}
        self._model = model
        self._buffers = buffers
        self._journal: list[tuple[Array, Array]] = []
        self._loop_steps = 0

    def predict(self, plan: Plan, inputs: dict[str, Any]) -> dict[str, Any]:
        program, signature = self._model.program, self._model.signature
        try:
            self.values = program_inputs(program, signature, inputs, self._model.round)
            results = dict(zip(program.body.outputs, self.run(plan), strict=True))
            return caller_outputs(signature, results, self._model.round)
        except ops.FAILURES as error:
            what = f"its description does not fit its program: {ops.explain(error)}"
            raise damaged(self._model.path, what) from error

    def run(self, plan: Plan, *arguments: Any) -> list[Any]:
        values = self.values
        values.update(zip(plan.inputs, arguments, strict=False))
        for step in plan.steps:
            try:
                for output, result in zip(step.op.outputs, self._step(step), strict=True):
                    values[output.name] = result
            except ops.FAILURES as error:
                raise InputError(
                    f"{self._model.path}: {step.op.type} {step.op.name!r} "
                    f"cannot run on these inputs: {ops.explain(error)}."
                ) from error
            for name in step.expired:
                del values[name]
        return self._fetch(plan.outputs)

    def roll_back(self) -> None:
        for region, old in reversed(self._journal):
            region[...] = old

    def _fetch(self, operands: Sequence[Operand]) -> list[Any]:
        return [self.values[each] if isinstance(each, str) else each for each in operands]

    def _step(self, step: Step) -> list[Any]:
        handler = step.handler
        if handler is None:
            return self._state_step(step)
        arguments = {**step.fixed}
        for name in step.deferred:
            arguments[name] = materialize(arguments[name])
        for name, variable in step.direct:
            arguments[name] = self.values[variable]
        for name, operands in step.variable.items():
            arguments[name] = handler.convert(name, self._fetch(operands))

        if step.in_place and arguments["x"] is self._buffers[step.in_place]:
            buffer, update = arguments.pop("x"), arguments.pop("update")
            self._write(buffer[*slice_index(**arguments), ...], update, step)
            return [buffer]
        context = step.context
        if step.blocks:
            blocks = [partial(self.run, block) for block in step.blocks]
            if step.op.type == "while_loop":
                blocks[1] = partial(self._loop_step, step)
            context = replace(context, blocks=blocks)
        return self._model.finish_op(step.op, arguments, handler.run(arguments, context))

    def _loop_step(self, loop: Step, *variables: Any) -> list[Any]:
        self._loop_steps += 1
        if self._loop_steps > MOST_LOOP_STEPS:
            raise UnsupportedError(
                f"{self._model.path}: while_loop {loop.op.name!r} has not ended, and this engine "
                f"stops a call after {MOST_LOOP_STEPS:,} steps of its loops. "
                "Check the loop's test and the inputs that it reads."
            )
        return self.run(loop.blocks[1], *variables)

    def _state_step(self, step: Step) -> list[Any]:
        buffer = self._buffers[str(step.op.inputs["input"][0])]
        if step.op.type == "read_state":
            return [buffer]
        (data,) = self._fetch(step.variable["data"])
        if data is not buffer:
            self._write(buffer, data, step)
        return []

    def _write(self, region: Array, update: Array, step: Step) -> None:
        """Overwrite a view of a state. A value that is still to be read keeps what it saw."""
        check_fit(update, region)
        for name, value in self.values.items():
            is_index = type(value) is np.ndarray and value.dtype.kind == "i"  # states hold floats
            if not is_index and name not in step.expired:
                self.values[name] = _detached(value, region)
        self._journal.append((region, region.copy()))
        region[...] = self._model.round(update)


def _detached(value: Any, region: Array) -> Any:
    if isinstance(value, list):
        return [_detached(item, region) for item in value]
    if isinstance(value, np.ndarray) and np.may_share_memory(value, region):
        return value.copy()
    return value
