"""A function run one op at a time, so that only that op's weights need be in memory."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from mlprogram.analysis.dataflow import Dataflow
from mlprogram.engines import chosen_function, open_function, portable
from mlprogram.engines.base import Model
from mlprogram.engines.inputs import check_inputs
from mlprogram.engines.numpy.features import caller_outputs, program_inputs
from mlprogram.engines.numpy.model import Excerpt, NumpyModel
from mlprogram.engines.numpy.plan import last_uses
from mlprogram.engines.numpy.refusals import check_support
from mlprogram.engines.numpy.rounding import round_quickly
from mlprogram.engines.numpy.state import BufferState, in_place_updates
from mlprogram.errors import InputError, UnsupportedError
from mlprogram.reader.mlpackage.package import path_of
from mlprogram.reader.program import Block, Op, Variable
from mlprogram.types import Array, Engine, ModelSource

Values = dict[str, Any]
"""A call's live values by name, its states among them. Only a state's array is ever changed."""

_ENGINES = ("numpy", "numpy-fp16", "native")


def detached(value: Any, *buffers: Array) -> Any:
    """A value that later writes to these buffers leave as it is."""
    if isinstance(value, list):
        return [detached(item, *buffers) for item in value]
    is_view = isinstance(value, np.ndarray) and any(np.may_share_memory(value, b) for b in buffers)
    return value.copy() if is_view else value


@dataclass
class Allowance:
    """The bytes of decompressed weights that may still stay loaded from one call to the next."""

    left: int = 2**28

    def take(self, size: int) -> bool:
        fits = size <= self.left
        if fits:
            self.left -= size
        return fits


class Stepper(Model):
    """Each op runs on the engine's own code, as a model of its own."""

    def __init__(
        self, path: ModelSource, function: str | None, engine: Engine, allowance: Allowance
    ) -> None:
        self._engine: Engine = "numpy" if engine == "auto" else engine
        if engine == "coreml":
            raise UnsupportedError(
                f"Core ML does not show the values inside a model. Use {', '.join(_ENGINES)}."
            )
        if self._engine not in _ENGINES:
            raise InputError(f"engine: expected one of {', '.join(_ENGINES)}; found {engine!r}.")
        source, name = open_function(path_of(path), chosen_function(path, function))
        super().__init__(source.path, name, source.description.functions[name])
        self.program = source.function(name)
        check_support(self.program, str(self.path))
        self.flow = Dataflow(self.program)
        body = self.program.body
        self.ops = [op for op in body.ops if not op.is_constant]
        self._description = source.description
        self._expired = last_uses(body, self.ops)
        self._constants = {out.name: op for op in body.ops if op.is_constant for out in op.outputs}
        variables = (*body.inputs, *(output for op in self.ops for output in op.outputs))
        self._variables = {variable.name: variable for variable in variables}
        self._allowance = allowance
        self._kept: dict[tuple[Op, str | None], NumpyModel] = {}
        self._in_place = in_place_updates(body)

    def as_held(self, name: str, value: Array) -> Array:
        """Another run's value as this engine would hold it, unless that would be infinite."""
        if self._engine != "numpy-fp16" or self.flow.type(name).dtype != "float16":
            return value
        rounded = round_quickly(value)
        return np.where(np.isinf(rounded), value, rounded)

    def make_state(self) -> BufferState:
        return BufferState(self)

    def begin(self, inputs: Mapping[str, Any], state: BufferState) -> Values:
        checked = check_inputs(self.signature.inputs, inputs, str(self.path))
        return program_inputs(self.program, self.signature, checked, round_quickly) | state.buffers

    def is_state_op(self, op: Op) -> bool:
        """Whether it reads or writes a state whole, as the ops around a cache's update do."""
        return op.type in ("read_state", "write_state") or op in self._in_place

    def step(self, op: Op, *calls: Values) -> None:
        """Run an op in each of these calls. Its weights are loaded once for them all."""
        load = cache(partial(self._load, op))
        for values in calls:
            if op.type == "read_state":
                values[op.outputs[0].name] = values[str(op.inputs["input"][0])]
            elif op.type == "write_state":
                state, (data,) = str(op.inputs["input"][0]), op.inputs["data"]
                if values.get(str(data)) is not values[state]:
                    values[state] = round_quickly(*self._evaluate(load(None), values, op))
            else:
                target = self._in_place.get(op)
                is_direct = target and values.get(str(op.inputs["x"][0])) is values[target]
                results = self._evaluate(load(target if is_direct else None), values, op)
                values.update(zip((each.name for each in op.outputs), results, strict=True))

    def _evaluate(self, model: NumpyModel, values: Values, op: Op) -> list[Any]:
        operands = {each.name: values[each.name] for each in model.program.body.inputs}
        states = {name: operands[name] for name in operands if name in self.signature.states}
        for buffer in states.values():  # the op may write to this state
            for name in values.keys() - states.keys() - set(self._expired[op]):
                values[name] = detached(values[name], buffer)
        return model.evaluate(operands, states)

    def forget(self, op: Op, *calls: Values) -> None:
        """Drop the values that no op after this one reads."""
        for values in calls:
            for name in self._expired[op]:
                del values[name]

    def end(self, values: Values, state: BufferState) -> dict[str, Any]:
        state.buffers = {name: values[name] for name in state.buffers}
        if fixed := [name for name in self.program.body.outputs if name in self._constants]:
            model = self._model([], fixed, fixed)
            values = values | dict(zip(fixed, model.evaluate({}, {}), strict=True))
        return caller_outputs(self.signature, values, round_quickly)

    def _predict(self, inputs: dict[str, Any], state: BufferState | None) -> dict[str, Any]:
        values = self.begin(inputs, state := state or self.make_state())
        for op in self.ops:
            self.step(op, values)
            self.forget(op, values)
        return self.end(values, state)

    def _load(self, op: Op, state: str | None) -> NumpyModel:
        """With a `state`, `op` updates it in place: a cache is too large to copy at every layer."""
        if kept := self._kept.get((op, state)):
            return kept
        if state:
            old, new = Variable("", op.outputs[0].type), op.outputs[0].name
            read = Op("read_state", op.name, {"input": (state,)}, (old,))
            write = Op("write_state", op.name, {"input": (state,), "data": (new,)}, ())
            update = replace(op, inputs={**op.inputs, "x": (old.name,)})
            model = self._model([read, update, write], [state, *update.reads()], [new])
        elif op.type == "write_state":  # its data may be a constant, which only an engine can read
            data = Variable("", self.flow.type(op.inputs["data"][0]))
            copy = Op("identity", op.name, {"x": op.inputs["data"]}, (data,))
            model = self._model([copy], list(copy.reads()), [data.name])
        else:
            model = self._model([op], list(op.reads()), [output.name for output in op.outputs])
        constants = (each for each in model.program.body.walk() if each.is_constant)
        shapes = (output.type.shape or () for each in constants for output in each.outputs)
        if self._allowance.take(sum(4 * math.prod(filter(None, shape)) for shape in shapes)):
            self._kept[op, state] = model
        return model

    def _model(self, ops: list[Op], reads: list[str], outputs: list[str]) -> NumpyModel:
        constants = dict.fromkeys(self._constants_behind(reads))
        inputs = (self._variables[name] for name in dict.fromkeys(reads) if name in self._variables)
        body = Block(tuple(inputs), (*constants, *ops), tuple(outputs))
        excerpt = Excerpt(self.path, self._description, replace(self.program, body=body))
        return portable(excerpt, self.function, self._engine, None)

    def _constants_behind(self, names: list[str]) -> Iterator[Op]:
        for name in names:
            if op := self._constants.get(name):
                yield from self._constants_behind(list(op.reads()))
                yield op
