"""How many times the ops inside a loop run, where the program alone decides that."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mlprogram import ops
from mlprogram.analysis.dataflow import Dataflow
from mlprogram.ops.control_flow import deciding_variables
from mlprogram.reader.program import Argument, Block, Op

_MOST_PASSES = 2**16


class _UnknownError(Exception):
    """A value that only a call can give."""


def repeats(flow: Dataflow) -> dict[Op, int | None]:
    """For each op inside a block, how often one call runs it. None where inputs decide."""
    return dict(_repeats(flow, flow.function.body, 1, is_inside=False))


def _repeats(
    flow: Dataflow, block: Block, times: int | None, *, is_inside: bool
) -> Iterator[tuple[Op, int | None]]:
    for op in block.ops:
        if is_inside:
            yield op, times
        passes = _passes(flow, op) if times and op.type == "while_loop" else None
        for inner in op.blocks:
            total = None if times is None or passes is None else times * passes
            yield from _repeats(flow, inner, total, is_inside=True)


def _passes(flow: Dataflow, loop: Op) -> int | None:
    """Runs the loop's counters alone, if they start from constants."""
    test, body = loop.blocks
    if (deciding := deciding_variables(loop)) is None:
        return None
    try:
        counters = {index: _value(flow, loop.inputs["loop_vars"][index], {}) for index in deciding}
        for passes in range(_MOST_PASSES):
            if not _results(flow, test, counters, [0])[0]:
                return passes
            counters = _results(flow, body, counters, sorted(deciding))
    except (_UnknownError, *ops.FAILURES):
        pass
    return None


def _results(
    flow: Dataflow, block: Block, given: dict[int, Any], wanted: Sequence[int]
) -> dict[int, Any]:
    known = {block.inputs[index].name: value for index, value in given.items()}
    return {index: _value(flow, block.outputs[index], known) for index in wanted}


def _value(flow: Dataflow, argument: Argument, known: dict[str, Any]) -> Any:
    if constant := flow.stored(argument):
        if constant.is_absent:
            raise _UnknownError
        return constant.read()
    if argument not in known:
        op = flow.producer(argument)
        if op is None or op.blocks or op.type not in ops.HANDLERS:
            raise _UnknownError
        handler, shape = ops.HANDLERS[op.type], flow.shape(op, "x") if op.type == "shape" else ()
        if shape and None not in shape:
            return np.array(shape, np.int32)
        arguments = {
            name: handler.convert(name, [_value(flow, each, known) for each in operands])
            for name, operands in op.inputs.items()
        }
        results = handler.run(arguments, ops.Context(op, flow.function.opset))
        known.update(zip((each.name for each in op.outputs), results, strict=True))
    return known[str(argument)]
