"""A function as a list of steps, with all that can be settled before the first call settled."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mlprogram import ops
from mlprogram.arrays import Array
from mlprogram.engines.buffers import in_place_updates
from mlprogram.engines.constants import find_constants, is_constant, materialize
from mlprogram.errors import UnsupportedError
from mlprogram.reader.program import Argument, Block, Constant, Function, Op

STATE_OPS = ("read_state", "write_state")

Operand = str | Array
"""A variable's name, or a constant's value."""


@dataclass(frozen=True, slots=True)
class Step:
    op: Op
    fixed: Mapping[str, Any]  # arguments known at load, as the handler takes them
    variable: Mapping[str, tuple[Operand, ...]]
    blocks: tuple["Plan", ...]
    expired: tuple[str, ...]  # variables that no later step reads
    in_place: str | None  # the state whose buffer this step may write into


@dataclass(frozen=True, slots=True)
class Plan:
    inputs: tuple[str, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Operand, ...]


def make_plan(function: Function, where: str) -> Plan:
    used = {op.type for op in function.body.walk()}
    if unknown := sorted(used - {*ops.HANDLERS, *STATE_OPS, "const"}):
        raise UnsupportedError(
            f"{where}: the portable engines have no op {', '.join(unknown)}. "
            'Run it on a Mac with engine="coreml".'
        )
    return _plan(function.body, find_constants(function))


def _plan(block: Block, constants: Mapping[str, Constant]) -> Plan:
    def operand(argument: Argument) -> Operand:
        source = constants.get(argument, argument) if isinstance(argument, str) else argument
        return source if isinstance(source, str) else materialize(source)

    computed = [op for op in block.ops if not is_constant(op)]
    expired = _last_uses(block, computed)
    in_place = in_place_updates(block)
    steps = []
    for op in computed:
        fixed, variable = {}, {}
        for name, arguments in op.inputs.items():
            operands = tuple(map(operand, arguments))
            if op.type in STATE_OPS or any(isinstance(each, str) for each in operands):
                variable[name] = operands
            else:
                fixed[name] = ops.HANDLERS[op.type].convert(name, operands)
        blocks = tuple(_plan(inner, constants) for inner in op.blocks)
        steps.append(Step(op, fixed, variable, blocks, tuple(expired[op]), in_place.get(op)))
    inputs = tuple(variable.name for variable in block.inputs)
    return Plan(inputs, tuple(steps), tuple(map(operand, block.outputs)))


def _last_uses(block: Block, computed: list[Op]) -> dict[Op, list[str]]:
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
