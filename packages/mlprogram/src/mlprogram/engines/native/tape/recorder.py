"""Walks a plan with shapes in place of values, and writes down what the kernels must do.

What does not depend on the inputs' values is computed now. An op with no translation is left to
NumPy, between two stretches of the tape. NotImplementedError means that no tape can hold the
function, since it has blocks, or shapes that depend on values.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from mlprogram.dtypes import compute_dtype
from mlprogram.engines.native.tape import fallback
from mlprogram.engines.native.tape.instructions import Recording
from mlprogram.engines.native.tape.tensors import FLOAT, Tensor, copying
from mlprogram.engines.native.tape.translations import TRANSLATIONS, reduction, slicing
from mlprogram.engines.native.tape.views import View, dense
from mlprogram.engines.numpy.plan import Operand, Plan, Step, defaults
from mlprogram.reader.program import Function
from mlprogram.reader.signature import Signature

Value = Any
"""A `Tensor`, or the array of a value that is known already."""


def record(
    plan: Plan,
    function: Function,
    inputs: Mapping[str, Any],
    signature: Signature | None,
) -> Recording:
    """With a `signature`, fp16 inputs and outputs are rounded."""
    if any(step.blocks or step.op.type.startswith("random_") for step in plan.steps):
        raise NotImplementedError("blocks, or random numbers")
    recorder = _Recorder(plan)
    for variable in function.body.inputs:
        if variable.type.kind != "state":
            rounds = signature is not None and variable.type.dtype == "float16"
            recorder.add_input(variable.name, inputs[variable.name], rounds=rounds)
    for name, feature in signature.states.items() if signature else ():
        recorder.add_state(name, feature.shape or ())
    for step in plan.steps:
        recorder.add_step(step)
    for name, operand in zip(function.body.outputs, plan.outputs, strict=True):
        rounds = signature is not None and signature.outputs[name].dtype == "float16"
        recorder.add_output(operand, rounds=rounds)
    return recorder.tape


class _Recorder:
    def __init__(self, plan: Plan) -> None:
        self.tape = Recording()
        self._values: dict[str, Value] = {}
        self._states: dict[str, View] = {}
        self._readers = Counter(name for step in plan.steps for name in set(step.op.reads()))
        self._readers.update(each for each in plan.outputs if isinstance(each, str))

    def add_input(self, name: str, example: Any, *, rounds: bool) -> None:
        if not isinstance(example, np.ndarray):
            raise NotImplementedError("an input that is no tensor")
        view = dense(example.shape, self.tape.argument(4 * example.size))
        self.tape.inputs.append(name)
        tensor = Tensor.at(self.tape, view, example.dtype)
        self._define(name, tensor.apply("ROUND_TO_FP16") if rounds else tensor)

    def add_state(self, name: str, shape: tuple[int, ...]) -> None:
        buffer = self.tape.argument(2 * int(np.prod(shape)))
        self.tape.states.append(name)
        self._states[name] = dense(shape, buffer, "FP16")
        self.tape.peaks[buffer] = View(buffer, (), (), "FP16", offset=buffer.size)

    def add_output(self, operand: Operand, *, rounds: bool) -> None:
        tensor = self._tensor(self._fetch(operand))
        tensor = tensor.apply("ROUND_TO_FP16") if rounds else tensor
        tensor.write(dense(tensor.shape, self.tape.argument(4 * tensor.size)))
        self.tape.outputs.append((tensor.shape, tensor.dtype))

    def add_step(self, step: Step) -> None:
        results = self._results(step) if step.handler else self._state_step(step)
        for output, result in zip(step.op.outputs, results, strict=True):
            self._define(output.name, result)
        for name in step.expired:
            del self._values[name]

    def _define(self, name: str, value: Value) -> None:
        self._values[name] = value
        if self._readers[name] != 1 and isinstance(value, Tensor):
            value.share()

    def _fetch(self, operand: Operand) -> Value:
        return self._values[operand] if isinstance(operand, str) else operand

    def _tensor(self, value: Value) -> Tensor:
        if isinstance(value, np.ndarray):
            return Tensor.of(self.tape, value)
        if not isinstance(value, Tensor):
            raise NotImplementedError("a value that is no tensor")
        return value

    def _results(self, step: Step) -> list[Value]:
        assert step.handler
        arguments, unknown = self._arguments(step)
        if not unknown:
            return step.handler.run(arguments, step.context)
        if step.op.type == "shape":
            return [np.array(arguments["x"].shape, np.int32)]
        try:
            return self._translate(step, arguments, unknown)
        except NotImplementedError:
            return fallback.leave_to_numpy(self.tape, step, arguments, unknown)

    def _arguments(self, step: Step) -> tuple[dict[str, Any], dict[str, list[Value]]]:
        """The handler's arguments, and the values of each parameter that is not wholly known."""
        arguments, unknown = dict(step.fixed), {}
        for name, operands in (*((n, [each]) for n, each in step.direct), *step.variable.items()):
            values = [self._fetch(each) for each in operands]
            if any(isinstance(each, Tensor) for each in values):
                unknown[name] = values
                arguments[name] = values[0]
            else:
                arguments[name] = step.convert(name, values)
        return arguments, unknown

    def _translate(
        self, step: Step, given: dict[str, Any], unknown: dict[str, list[Value]]
    ) -> list[Value]:
        assert step.handler
        op, arguments = step.op, defaults(step.op.type) | given
        if op.type not in TRANSLATIONS:
            raise NotImplementedError
        bounds = ("begin", "end") if op.type.startswith("slice_") else ()
        for name, value in given.items():
            if step.handler.converters[name] is tuple:
                arguments[name] = [self._tensor(each) for each in unknown.get(name, value)]
            elif isinstance(value, np.ndarray):
                arguments[name] = Tensor.of(self.tape, value)
            elif name in unknown and not (step.handler.takes_as_is(name) or name in bounds):
                raise NotImplementedError(f"{name} is not known until the call")
        if step.in_place and arguments["x"].place == (state := self._states[step.in_place]):
            update, whole = arguments.pop("update"), arguments.pop("x")
            self._write(slicing.region(whole, update.shape, **arguments), update, step)
            return [Tensor.at(self.tape, state)]
        if op.type == "slice_by_index":
            arguments["lengths"] = op.outputs[0].type.shape
        returned = TRANSLATIONS[op.type](**arguments)
        results = returned if isinstance(returned, list) else [returned]
        if [each.dtype for each in results] != [compute_dtype(o.type.dtype) for o in op.outputs]:
            raise NotImplementedError("another dtype")
        return results

    def _state_step(self, step: Step) -> list[Value]:
        if (state := self._states.get(str(step.op.inputs["input"][0]))) is None:
            raise NotImplementedError("a state in fp32")
        if step.op.type == "read_state":
            return [Tensor.at(self.tape, state)]
        data = self._tensor(self._fetch(*step.variable["data"]))
        if data.place != state:
            self._write(state, data, step)
        return []

    def _write(self, region: View, update: Tensor, step: Step) -> None:
        """Overwrite a view of a state. A value that is still to be read keeps what it saw."""
        if update.shape != region.shape or update.dtype != FLOAT:
            raise ValueError(f"{list(update.shape)} does not fit {list(region.shape)}")
        rows = update.viewed(update.dense_view)  # in fp32, so it does not lie in a state
        for name, value in self._values.items():
            if name not in step.expired and isinstance(value, Tensor) and value.reads(region):
                value.move_to(value.write(dense(value.shape)))
        tape, old = self.tape, dense(region.shape)
        peak = Tensor.at(tape, tape.peaks[region.buffer])
        peak.apply("MAXIMUM", reduction.peak(rows)).write(peak.view)
        tape.instructions.append(copying(old, region))
        tape.undoing.append((len(tape.instructions), copying(region, old)))
        rows.write(region)
