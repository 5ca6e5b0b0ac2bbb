"""A function as a list of steps, with all that can be settled before the first call settled."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from mlprogram import ops
from mlprogram.engines.numpy.constants import find_constants, materialize
from mlprogram.engines.numpy.refusals import check_support
from mlprogram.engines.numpy.state import in_place_updates
from mlprogram.errors import damaged
from mlprogram.reader.program import Argument, Block, Constant, Function, Op
from mlprogram.types import Array

_LEAST_DEFERRED = 2**16  # values

Operand = str | Array
"""A variable's name, or a constant's value."""

ConstantReader = Callable[[Op, str, Constant], Any]
"""How an engine holds the constant that is given for one parameter of an op."""


@dataclass(frozen=True, slots=True)
class Step:
    op: Op
    handler: ops.Handler | None  # None for the two state ops, which the engine runs itself
    context: ops.Context
    fixed: Mapping[str, Any]  # arguments known at load, as the handler takes them
    deferred: tuple[str, ...]  # those of them that are still a `Constant`, to be read at each call
    direct: tuple[tuple[str, str], ...]  # parameters that take one variable as it is
    variable: Mapping[str, tuple[Operand, ...]]  # the rest
    blocks: tuple["Plan", ...]
    expired: tuple[str, ...]  # variables that no later step reads
    in_place: str | None  # the state whose buffer this step may write into

    def convert(self, parameter: str, values: Sequence[Any]) -> Any:
        """The values of a parameter that is not `fixed`, as the handler takes them."""
        if self.handler and parameter in self.variable:
            return self.handler.convert(parameter, values)
        return values[0]


@dataclass(frozen=True, slots=True)
class Plan:
    inputs: tuple[str, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Operand, ...]


def make_plan(function: Function, where: str, read_constant: ConstantReader | None = None) -> Plan:
    check_support(function, where)
    try:
        with np.errstate(all="ignore"):
            constants = find_constants(function, halves=read_constant is not None)
            return _plan(function.body, constants, function.opset, read_constant)
    except ops.FAILURES as error:
        raise damaged(where, f"a constant cannot be read: {ops.explain(error)}") from error


def defer_weights(op: Op, parameter: str, constant: Constant) -> Any:
    """A `ConstantReader` under which only the weights of the op that is running are in memory."""
    handler = ops.HANDLERS.get(op.type)
    is_large = math.prod(filter(None, constant.type.shape or ())) >= _LEAST_DEFERRED
    is_deferred = is_large and handler is not None and handler.takes_as_is(parameter)
    return constant if is_deferred else materialize(constant)


def _plan(
    block: Block,
    constants: Mapping[str, Constant],
    opset: int,
    read_constant: ConstantReader | None = None,
) -> Plan:
    def operand(argument: Argument, read: Callable[[Constant], Array] = materialize) -> Operand:
        source = constants.get(argument, argument) if isinstance(argument, str) else argument
        return source if isinstance(source, str) else read(source)

    computed = [op for op in block.ops if not op.is_constant]
    expired = last_uses(block, computed)
    in_place = in_place_updates(block)
    steps = []
    for op in computed:
        handler = ops.HANDLERS.get(op.type)
        fixed, direct, variable = {}, [], {}
        for name, arguments in op.inputs.items():
            read = partial(read_constant, op, name) if read_constant else materialize
            operands = tuple(operand(each, read) for each in arguments)
            if handler and not any(isinstance(each, str) for each in operands):
                fixed[name] = handler.convert(name, operands)
            elif handler and handler.takes_as_is(name):
                direct.append((name, str(operands[0])))
            else:
                variable[name] = operands
        step = Step(
            op=op,
            handler=handler,
            context=ops.Context(op, opset),
            fixed=fixed,
            deferred=tuple(name for name, each in fixed.items() if isinstance(each, Constant)),
            direct=tuple(direct),
            variable=variable,
            blocks=tuple(_plan(inner, constants, opset) for inner in op.blocks),
            expired=tuple(expired[op]),
            in_place=in_place.get(op),
        )
        steps.append(step)
    inputs = tuple(variable.name for variable in block.inputs)
    return Plan(inputs, tuple(steps), tuple(map(operand, block.outputs)))


@cache
def defaults(op_type: str) -> dict[str, Any]:
    """The values of the parameters that an op may leave out."""
    parameters = inspect.signature(ops.HANDLERS[op_type].function).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def last_uses(block: Block, computed: list[Op]) -> dict[Op, list[str]]:
    """For each op, the block's own results that are dead once it has run."""
    last_use: dict[str, Op] = {}
    for op in computed:
        last_use.update({name: op for name in op.reads() if name in last_use})
        last_use.update({output.name: op for output in op.outputs})
    expired: dict[Op, list[str]] = {op: [] for op in computed}
    for name, op in last_use.items():
        if name not in block.outputs:
            expired[op].append(name)
    return expired
