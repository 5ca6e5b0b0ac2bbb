"""An ML Program as plain objects. Engines and the lint work on these, never on the protobuf."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from mlprogram.reader.weights import Blob
from mlprogram.types import Array


@dataclass(frozen=True, slots=True)
class Type:
    """A value's type. A list or a state carries the dtype and shape of what it holds.

    An axis of unknown length is None, and so is a shape of unknown rank.
    """

    dtype: str
    shape: tuple[int | None, ...] | None
    kind: Literal["tensor", "state", "list", "dictionary"] = "tensor"


@dataclass(frozen=True, slots=True)
class Variable:
    name: str
    type: Type


@dataclass(frozen=True, slots=True, eq=False)
class Constant:
    """A stored value, read on demand. Constants with equal keys hold equal values.

    One that `is_stored` lies in a weight file. If that `is_absent`, it cannot be read, and
    otherwise `blob` has its bytes.
    """

    type: Type
    key: Hashable
    read: Callable[[], Array]
    is_stored: bool = False
    is_absent: bool = False
    blob: Blob | None = None


Argument = str | Constant
"""A variable's name, or a value given in place."""


@dataclass(frozen=True, slots=True, eq=False)
class Op:
    """One operation. Attributes, such as a `const`'s `val`, count among its inputs."""

    type: str
    name: str
    inputs: Mapping[str, tuple[Argument, ...]]
    outputs: tuple[Variable, ...]
    blocks: tuple["Block", ...] = ()

    @property
    def is_constant(self) -> bool:
        return self.type == "const" or self.type.startswith("constexpr_")

    def reads(self) -> Iterator[str]:
        """The name of every variable that this op or a block inside it reads."""
        for arguments in self.inputs.values():
            yield from (argument for argument in arguments if isinstance(argument, str))
        for block in self.blocks:
            yield from block.outputs
            for op in block.ops:
                yield from op.reads()


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class EditedOp(Op):
    """An op with other operands or results. It is saved with the attributes of its `origin`."""

    origin: Op


@dataclass(frozen=True, slots=True, eq=False)
class Block:
    inputs: tuple[Variable, ...]
    ops: tuple[Op, ...]
    outputs: tuple[str, ...]

    def walk(self) -> Iterator[Op]:
        """Every op in order, those in nested blocks too."""
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()


@dataclass(frozen=True, slots=True, eq=False)
class Function:
    """An entry point. `opset` is 5 for CoreML5 (iOS 15), up to 9 for iOS 26."""

    name: str
    opset: int
    body: Block
