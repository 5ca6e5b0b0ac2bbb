"""A value during a recording. It is computed only when something asks where it lies.

Until then it knows its operands. So a run of elementwise ops becomes one instruction, and a later
op can look back for a pattern.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from mlprogram.engines.native.kernels import NUMBERS
from mlprogram.engines.native.tape.instructions import Instruction, Recording
from mlprogram.engines.native.tape.views import View, broadcast_shape, dense, resolved
from mlprogram.types import Array, Shape

FLOAT, INT, BOOL = np.dtype(np.float32), np.dtype(np.int32), np.dtype(bool)

Operand: TypeAlias = "Tensor | float"

_CHEAP = ("ADD", "SUB", "MUL")
_TESTS = ("LESS", "LESS_EQUAL", "EQUAL")


def held(array: Array) -> Array:
    """As the kernels hold it: dense, in four bytes an element."""
    if array.dtype == BOOL:
        array = array.astype(INT)
    return array if array.flags.c_contiguous else array.copy()


class Tensor:
    """`op` is an `Operation` of `tape.h`, or else any name, and then `make` computes the value.

    `detail` is the array of a constant, or the axis of an op that has one.
    """

    __slots__ = ("_make", "cost", "detail", "dtype", "op", "operands", "place", "shape", "tape")

    def __init__(
        self,
        tape: Recording,
        shape: Shape,
        dtype: np.dtype[Any],
        op: str = "",
        operands: Sequence["Tensor"] = (),
        make: Callable[[], View] | None = None,
        detail: Any = None,
    ) -> None:
        if 0 in shape or dtype not in (FLOAT, INT, BOOL):
            raise NotImplementedError(f"a tensor of {dtype} {list(shape)}")
        self.tape, self.shape, self.dtype, self.detail = tape, shape, dtype, detail
        self.op, self.operands, self._make = op, operands, make
        self.place: View | None = None
        self.cost: int = 1 + sum(each.cost for each in operands)  # values in a map, at most
        if self.cost > NUMBERS["MOST_VALUES"]:
            self.cost = 1 + sum(each.compute().cost for each in operands)

    @classmethod
    def at(cls, tape: Recording, view: View, dtype: np.dtype[Any] = FLOAT) -> "Tensor":
        return cls(tape, view.shape, dtype).move_to(view)

    @classmethod
    def of(cls, tape: Recording, array: Array) -> "Tensor":
        def make() -> View:
            return tape.constant(held(array))

        return cls(tape, array.shape, array.dtype, "const", make=make, detail=array)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def view(self) -> View:
        if self.place is None:
            self.move_to(self._make() if self._make else self.write(dense(self.shape)))
        assert self.place
        return self.place

    @property
    def dense_view(self) -> View:
        """In row-major order, and not in fp16."""
        view = self.view
        is_fit = view.is_dense and view.format == "WORD"
        return view if is_fit else self.write(dense(self.shape))

    def compute(self) -> "Tensor":
        return self.move_to(self.view)

    def move_to(self, view: View) -> "Tensor":
        if self.operands:
            self.op, self.operands, self.cost = "", (), 1
        self.place = view
        return self

    def share(self) -> None:
        """Several ops will read this. Each may scale a tensor for itself, but no more than that."""
        if self.op in NUMBERS:
            large = [each.cost for each in self.operands if each.size > 1]
            if self.op not in _CHEAP or large != [1]:
                self.compute()

    def reads(self, region: View) -> bool:
        if self.place:
            return self.place.may_overlap(region)
        return any(each.reads(region) for each in self.operands)

    def write(self, target: View) -> View:
        """One pass that fills `target`, doing all the elementwise work that is still to be done."""
        leaves: dict[Tensor, View] = {}
        steps: dict[Tensor, tuple[str, Sequence[Tensor]]] = {}

        def visit(tensor: Tensor) -> None:
            if tensor in leaves or tensor in steps:
                return
            if tensor.op in NUMBERS and tensor.size == self.size:
                step = tensor.op, tensor.operands  # first: a leaf may need this tensor computed
                for operand in tensor.operands:
                    visit(operand)
                steps[tensor] = step
            else:
                leaves[tensor] = tensor.view.broadcast(self.shape).merged()

        visit(self)
        numbers = {tensor: number for number, tensor in enumerate([*leaves, *steps])}
        settings: list[int] = []
        for op, operands in steps.values():
            given = [numbers[each] for each in operands]
            settings += NUMBERS[op], *(given * 3)[:3]
        self.tape.emit("MAP", [target.merged(), *leaves.values()], *settings)
        return target

    def viewed(self, view: View) -> "Tensor":
        return Tensor.at(self.tape, view, self.dtype)

    def like(self, operand: Operand) -> "Tensor":
        if isinstance(operand, Tensor):
            return operand
        array = np.array(operand, self.dtype)
        return self.tape.once((self.dtype, array.tobytes()), lambda: Tensor.of(self.tape, array))

    def apply(self, op: str, *others: Operand, dtype: np.dtype[Any] | None = None) -> "Tensor":
        """An elementwise operation, of integers if this tensor has them."""
        operands = (self, *map(self.like, others))
        if op in _TESTS:
            dtype = BOOL
        if op != "SELECT" and self.dtype != FLOAT and op != "TO_FLOAT":
            op = f"INT_{op}"
        if op not in NUMBERS or len({each.dtype for each in operands[op == "SELECT" :]}) > 1:
            raise NotImplementedError(op)
        shape = broadcast_shape(*(each.shape for each in operands))
        return Tensor(
            self.tape, shape, operands[-1].dtype if dtype is None else dtype, op, operands
        )

    def reshape(self, *shape: int) -> "Tensor":
        sizes = resolved(shape, self.size)

        def make() -> View:
            return self.view.reshaped(sizes) or dense(sizes, self.write(dense(self.shape)).buffer)

        if sizes == self.shape:
            return self
        return Tensor(self.tape, sizes, self.dtype, "reshape", [self], make)

    def transpose(self, order: Sequence[int]) -> "Tensor":
        return self.viewed(self.view.transposed(order))

    @property
    def swapped(self) -> "Tensor":
        """Its last two axes."""
        return self.transpose([*range(self.rank - 2), -1, -2])

    def __add__(self, other: Operand) -> "Tensor":
        return self.apply("ADD", other)

    def __sub__(self, other: Operand) -> "Tensor":
        return self.apply("SUB", other)

    def __mul__(self, other: Operand) -> "Tensor":
        return self.apply("MUL", other)

    def __truediv__(self, other: Operand) -> "Tensor":
        return self.apply("DIV", other)

    def __rtruediv__(self, other: float) -> "Tensor":
        return self.like(other) / self


def copying(target: View, source: View) -> Instruction:
    return Instruction("MAP", [target.merged(), source.merged()])
