"""The `numpy` engine: the reference. It computes in fp32, and rounds fp16 states and features."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from mlprogram import ops
from mlprogram.arrays import Array, compute_dtype, round_to_fp16
from mlprogram.engines.base import Model
from mlprogram.engines.buffers import BufferState
from mlprogram.engines.plan import Operand, Plan, Step, make_plan
from mlprogram.errors import InputError
from mlprogram.ops.slicing import slice_index
from mlprogram.reader.package import Package
from mlprogram.reader.program import Op


class NumpyModel(Model):
    engine = "numpy"

    def __init__(self, package: Package, function: str) -> None:
        super().__init__(package.path, function, package.description.functions[function])
        self.program = package.function(function)
        self._plan = make_plan(self.program, str(package.path))
        self._input_types = {variable.name: variable.type for variable in self.program.body.inputs}

    def make_state(self) -> BufferState:
        return BufferState(self)

    def finish_op(self, op: Op, arguments: dict[str, Any], results: list[Any]) -> list[Any]:
        """What an op's results become. An engine that models a device's arithmetic overrides it."""
        return results

    def _predict(self, inputs: dict[str, Any], state: BufferState | None) -> dict[str, Any]:
        call = _Call(self, state.buffers if state else {})
        for name, array in inputs.items():
            declared = self._input_types[name]
            value = _as_feature(array, declared.dtype)
            call.values[name] = value.reshape(()) if declared.shape == () else value
        try:
            with np.errstate(all="ignore"):
                results = dict(zip(self.program.body.outputs, call.run(self._plan), strict=True))
        except BaseException:
            call.roll_back()
            raise
        return {
            name: np.atleast_1d(_as_feature(results[name], feature.dtype))
            for name, feature in self.signature.outputs.items()
        }


def _as_feature(array: Array, dtype: str) -> Array:
    """A dense copy of `array` that holds only what a feature of this dtype can."""
    rounded = round_to_fp16(array) if dtype == "float16" else array
    return rounded.astype(compute_dtype(dtype), order="C", copy=rounded is array)


class _Call:
    """One prediction: its live values, and a journal that can undo its writes to the state."""

    def __init__(self, model: NumpyModel, buffers: dict[str, Array]) -> None:
        self.values: dict[str, Any] = {}
        self._model = model
        self._buffers = buffers
        self._journal: list[tuple[Array, Any, Array]] = []

    def run(self, plan: Plan, *arguments: Any) -> list[Any]:
        self.values.update(zip(plan.inputs, arguments, strict=False))
        for step in plan.steps:
            try:
                results = self._step(step)
            except (ValueError, IndexError) as error:
                raise InputError(
                    f"{self._model.path}: {step.op.type} {step.op.name!r} "
                    f"cannot run on these inputs: {error}."
                ) from error
            for output, result in zip(step.op.outputs, results, strict=True):
                self.values[output.name] = result
            for name in step.expired:
                self.values.pop(name, None)
        return self._fetch(plan.outputs)

    def roll_back(self) -> None:
        for buffer, index, old in reversed(self._journal):
            buffer[index] = old

    def _fetch(self, operands: Sequence[Operand]) -> list[Any]:
        return [self.values[each] if isinstance(each, str) else each for each in operands]

    def _step(self, step: Step) -> list[Any]:
        op = step.op
        if op.type == "read_state":
            return [self._buffers[str(op.inputs["input"][0])]]
        if op.type == "write_state":
            buffer = self._buffers[str(op.inputs["input"][0])]
            (data,) = self._fetch(step.variable["data"])
            if data is not buffer:
                self._write(buffer, ..., data, step)
            return []

        handler = ops.HANDLERS[op.type]
        arguments = dict(step.fixed)
        for name, operands in step.variable.items():
            arguments[name] = handler.convert(name, self._fetch(operands))
        if step.in_place and arguments["x"] is self._buffers[step.in_place]:
            buffer, update = arguments.pop("x"), arguments.pop("update")
            self._write(buffer, slice_index(**arguments), update, step)
            return [buffer]
        blocks = [partial(self.run, block) for block in step.blocks]
        results = handler.run(arguments, ops.Context(op, self._model.program.opset, blocks))
        return self._model.finish_op(op, arguments, results)

    def _write(self, buffer: Array, index: Any, update: Array, step: Step) -> None:
        if buffer[index].shape != update.shape:
            raise ValueError(
                f"{list(update.shape)} does not fit the slice {list(buffer[index].shape)}"
            )
        # A value that is still to be read keeps what it saw of the state.
        for name, value in self.values.items():
            if name not in step.expired:
                self.values[name] = _detached(value, buffer)
        self._journal.append((buffer, index, buffer[index].copy()))
        buffer[index] = round_to_fp16(update)


def _detached(value: Any, buffer: Array) -> Any:
    if isinstance(value, list):
        return [_detached(item, buffer) for item in value]
    if isinstance(value, np.ndarray) and np.may_share_memory(value, buffer):
        return value.copy()
    return value
