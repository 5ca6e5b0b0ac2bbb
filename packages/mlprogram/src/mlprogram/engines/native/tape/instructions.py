"""A recording: instructions over views, and their words, as `kernels/tape.h` lays them out."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mlprogram.engines.native.kernels import NUMBERS
from mlprogram.engines.native.tape.views import SCRATCH, Buffer, View, dense
from mlprogram.types import Array

ALIGNMENT = 64

_ABSENT = (NUMBERS["CONSTANTS"], 0, -1, NUMBERS["ABSENT"], 0)


class Instruction(NamedTuple):
    """`kernel` is a name in `tape.h`, or a function of the scratch memory for Python to call."""

    kernel: str | Callable[[Array], None]
    operands: Sequence[View | None]
    settings: Sequence[int] = ()

    def words(self) -> list[int]:
        if not isinstance(self.kernel, str):
            return []
        words = [NUMBERS[self.kernel], len(self.operands), len(self.settings)]
        for view in self.operands:
            if view is None:
                words += _ABSENT
                continue
            buffer, shape, strides, format, offset, shift = view
            shifted = shift.buffer.offset if shift else -1
            words += buffer.base, buffer.offset + offset, shifted, NUMBERS[format], len(shape)
            for axis in zip(shape, strides, strict=True):
                words += axis
        words += self.settings
        return words


@dataclass
class Recording:
    """After the constants and the scratch memory, a call's addresses are its inputs', its states'
    and its outputs', in that order.

    `undoing` has, for each write to a state, its place among the instructions and one that takes
    it back. `peaks` has a bound on the magnitudes in each buffer that has one yet.
    """

    inputs: list[str] = field(default_factory=list)
    states: list[str] = field(default_factory=list)
    outputs: list[tuple[tuple[int, ...], np.dtype[Any]]] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    undoing: list[tuple[int, Instruction]] = field(default_factory=list)
    constants: list[Array] = field(default_factory=list)
    peaks: dict[Buffer, View] = field(default_factory=dict)
    _results: dict[Hashable, Any] = field(default_factory=dict)

    def emit(self, kernel: str, operands: Sequence[View | None], *settings: int) -> None:
        self.instructions.append(Instruction(kernel, operands, settings))

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """What layers have in common is worked out for the first of them."""
        if key not in self._results:
            self._results[key] = make()
        return self._results[key]

    def constant(self, array: Array, format: str = "WORD") -> View:
        """The kernels find it by its address, so it is kept."""
        self.constants.append(array := np.require(array, requirements="C"))
        buffer = Buffer(array.nbytes, NUMBERS["CONSTANTS"], array.ctypes.data)
        return dense(array.shape, buffer, format)

    def argument(self, size: int) -> Buffer:
        """For the input, state or output that is about to be listed."""
        count = len(self.inputs) + len(self.states) + len(self.outputs)
        return Buffer(size, NUMBERS["FIRST_ARGUMENT"] + count)

    def place_scratch(self) -> int:
        """Gives each piece of scratch memory an offset, and returns the bytes that all need.

        A piece takes the place of the last one of its size to have died, which is likely in cache.
        """
        uses = [_scratch(each) for each in self.instructions + [undo for _, undo in self.undoing]]
        last = {buffer: index for index, used in enumerate(uses) for buffer in used}
        free: dict[int, list[int]] = {}
        placed, total = set(), 0
        for index, used in enumerate(uses):
            for buffer in used:
                if buffer in placed:
                    continue
                placed.add(buffer)
                if spare := free.get(buffer.size):
                    buffer.offset = spare.pop()
                else:
                    buffer.offset, total = total, total - buffer.size // -ALIGNMENT * ALIGNMENT
            for buffer in used:
                if last[buffer] == index:
                    free.setdefault(buffer.size, []).append(buffer.offset)
        return total


def _scratch(instruction: Instruction) -> dict[Buffer, None]:
    used: dict[Buffer, None] = {}
    for view in filter(None, instruction.operands):
        if view.buffer.base == SCRATCH:
            used[view.buffer] = None
        if view.shift:
            used[view.shift.buffer] = None
    return used
