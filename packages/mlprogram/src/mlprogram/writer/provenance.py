"""Whether a compiled model's program is its package's, whichever compiler made it."""

from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from mlprogram.analysis.dataflow import reading
from mlprogram.errors import Error
from mlprogram.reader.mlpackage.package import Package
from mlprogram.reader.program import Argument, Block, Op
from mlprogram.writer.printer import Printer
from mlprogram.writer.rewrites import rewritten, text_version

_UNPRINTABLE = (Error, LookupError, RuntimeError, StopIteration, TypeError, ValueError)


def program_differences(source: Path, compiled: Path) -> Iterator[tuple[str, str]]:
    """Each function that both have and that differs, with the first place where it does.

    A weight counts by its place in its file, which is not read.
    """
    package, model = Package(source, weights="unread"), Package(compiled, weights="unread")
    for name in package.description.functions:
        if name in model.description.functions and not _prints_alike(package, model, name):
            flow = _Flow()
            with reading(compiled, name):
                ours, theirs = (flow.steps(each.function(name).body) for each in (package, model))
            for steps, others, side in ((ours, theirs, "differs at"), (theirs, ours, "adds")):
                if place := next((steps[step] for step in steps if step not in others), None):
                    yield name, f"a program that {side} {place}"
                    break


def _prints_alike(package: Package, model: Package, name: str) -> bool:
    """The usual case, and several times as quick as following the values."""
    with suppress(*_UNPRINTABLE):
        text = Printer(text_version(package)).function(name, rewritten(package, name))
        return model.compiled is not None and model.compiled.text.source(name) == text
    return False


class _Flow:
    """Numbers each value by how it is computed, so that what a compiler may change does not count.

    That is the names inside a function, and whether a constant is named or given in place.
    """

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def steps(self, body: Block) -> dict[int, str]:
        """Each op's number and each result's, with words for it."""
        self._steps: dict[int, str] = {}
        self._writes = 0  # the last write to a state, which every later use of one depends on
        self._values = {v.name: self._number("input", v) for v in body.inputs}
        self._steps |= {self._values[v.name]: f"the input {v.name!r}" for v in body.inputs}
        self._block(body, 0)
        # Apple's compiler ends a classifier at its probabilities.
        scores = [op.inputs["probabilities"][0] for op in body.ops if op.type == "classify"]
        dropped = {each.name for op in body.ops if op.type == "classify" for each in op.outputs}
        for result in (*scores, *(name for name in body.outputs if name not in dropped)):
            number = self._number("result", result, self._value(result))
            self._steps[number] = f"the result {result!r}"
        return self._steps

    def _block(self, block: Block, depth: int) -> tuple[int, ...]:
        for index, variable in enumerate(block.inputs if depth else ()):
            self._values[variable.name] = self._number("parameter", depth, index, variable.type)
        for op in block.ops:
            if op.type == "const":
                self._values[op.outputs[0].name] = self._value(op.inputs["val"][0])
            else:
                self._op(op, depth)
        return tuple(self._values[name] for name in block.outputs)

    def _op(self, op: Op, depth: int) -> None:
        arguments = tuple((key, *map(self._value, op.inputs[key])) for key in sorted(op.inputs))
        blocks = tuple(self._block(block, depth + 1) for block in op.blocks)
        after = self._writes if op.type.endswith("_state") else None
        types = tuple(each.type for each in op.outputs)
        number = self._number(op.type, arguments, blocks, types, after)
        if op.type == "write_state":
            self._writes = number
        if op.type != "classify":
            self._steps.setdefault(number, f"the {op.type} {op.name!r}")
        for index, variable in enumerate(op.outputs):
            self._values[variable.name] = self._number(number, index)

    def _value(self, argument: Argument) -> int:
        if isinstance(argument, str):
            return self._values[argument]
        if argument.is_stored:
            return self._number(argument.key)
        values = argument.read()
        if values.dtype.kind == "f":  # the text keeps no NaN's sign or payload
            values = np.where(np.isnan(values), np.nan, values)
        return self._number(argument.type, values.tobytes())

    def _number(self, *key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers) + 1)
