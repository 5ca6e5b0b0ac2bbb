"""An ONNX graph as expressions. Each value points at its operands, so a lowering can look back."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeAlias

import numpy as np

from mlprogram.types import Array

Operand: TypeAlias = "Value | float | Sequence[int]"
"""A number stands for a float32 scalar, and a sequence for an int64 vector."""

_serial = count()


@dataclass(slots=True, eq=False)
class Value:
    """A node's result, a constant (`array`), or a variable from outside the graph (`variable`).

    `shape` is the program's word for it, and None for a value that the program does not name.
    A node with several results is a value too, and is read through `Part` values.
    """

    op: str = ""
    operands: tuple["Value", ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    array: Array | None = None
    variable: str | None = None
    dtype: np.dtype[Any] = field(default=np.dtype(np.float32))
    shape: tuple[int | None, ...] | None = None
    serial: int = field(default_factory=_serial.__next__)

    @property
    def sizes(self) -> tuple[int | None, ...]:
        if self.shape is None:
            raise NotImplementedError("the rank is unknown")
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.sizes)

    def __add__(self, other: Operand) -> "Value":
        return node("Add", self, other)

    def __sub__(self, other: Operand) -> "Value":
        return node("Sub", self, other)

    def __mul__(self, other: Operand) -> "Value":
        return node("Mul", self, other)

    def __truediv__(self, other: Operand) -> "Value":
        return node("Div", self, other)

    def reshape(self, shape: Operand) -> "Value":
        """A 0 keeps the length of the same axis."""
        if self.array is not None and isinstance(shape, Sequence) and 0 not in shape:
            return constant(self.array.reshape(shape))
        return node("Reshape", self, shape)


def constant(array: Array) -> Value:
    return Value(array=array, dtype=array.dtype, shape=array.shape)


def node(op: str, *operands: "Operand | None", **attributes: Any) -> Value:
    """An op of ONNX, or of ONNX Runtime if it is written `com.microsoft.Name`."""
    return Value(op, tuple(_value(each) for each in operands if each is not None), attributes)


def parts(several: Value, number: int) -> tuple[Value, ...]:
    return tuple(node("Part", several, index=index, number=number) for index in range(number))


def ancestry(outputs: Iterable[Value]) -> list[Value]:
    """The outputs and all that they depend on, each after its operands."""
    found, waiting = set(), list(outputs)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += value.operands
    return sorted(found, key=lambda value: value.serial)


def _value(operand: Operand) -> Value:
    if isinstance(operand, Value):
        return operand
    return constant(np.array(operand, np.int64 if isinstance(operand, Sequence) else np.float32))
