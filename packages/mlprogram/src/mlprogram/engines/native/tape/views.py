"""Where a tensor's elements lie. Slices, reshapes and transposes only make another view."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlprogram.engines.native.kernels import NUMBERS
from mlprogram.types import Shape

SCRATCH = NUMBERS["SCRATCH"]


@dataclass(eq=False, slots=True)
class Buffer:
    """`size` bytes, from `offset` after one of a call's addresses. Scratch is placed at the end."""

    size: int
    base: int = SCRATCH
    offset: int = 0


class Shift(NamedTuple):
    """A distance in bytes that is known only during a call: where it is kept, and its most."""

    buffer: Buffer
    most: int


class View(NamedTuple):
    """`offset` counts bytes, and `strides` count elements. None is negative."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    format: str = "WORD"
    offset: int = 0
    shift: Shift | None = None

    @property
    def itemsize(self) -> int:
        return 4 if self.format == "WORD" else 2

    @property
    def is_dense(self) -> bool:
        merged = self.merged()
        return merged.strides == (1,) or merged.shape == (1,)

    def laid(self, shape: Shape, strides: Shape) -> "View":
        return View(self.buffer, shape, strides, self.format, self.offset, self.shift)

    def merged(self) -> "View":
        """The same elements in the same order, on the fewest axes, but at least one."""
        shape: list[int] = []
        strides: list[int] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size == 1:
                continue
            if strides and strides[-1] == size * stride:
                shape[-1], strides[-1] = shape[-1] * size, stride
            else:
                shape.append(size)
                strides.append(stride)
        return self.laid(tuple(shape) or (1,), tuple(strides) or (0,))

    def reshaped(self, shape: Shape) -> "View | None":
        """None if it would take a copy."""
        merged, strides = self.merged(), []
        runs = list(zip(merged.shape, merged.strides, strict=True))
        left, stride = runs.pop()
        for size in reversed(shape):
            if left == 1 and runs:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return self.laid(shape, tuple(reversed(strides)))

    def transposed(self, order: Sequence[int]) -> "View":
        return self.laid(tuple(self.shape[i] for i in order), tuple(self.strides[i] for i in order))

    def broadcast(self, shape: Shape) -> "View":
        if shape == self.shape:
            return self
        own = (
            stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)
        )
        return self.laid(shape, (0,) * (len(shape) - len(self.shape)) + tuple(own))

    def cut(self, axis: int, start: int, length: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        offset = self.offset + start * strides[axis] * self.itemsize
        shape[axis], strides[axis] = length, strides[axis] * step
        return View(self.buffer, tuple(shape), tuple(strides), self.format, offset, self.shift)

    def may_overlap(self, other: "View") -> bool:
        return (
            self.buffer is other.buffer
            and self.offset < other._end()
            and other.offset < self._end()
        )

    def _end(self) -> int:
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return self.offset + (last + 1) * self.itemsize + (self.shift.most if self.shift else 0)


def dense(shape: Shape, buffer: Buffer | None = None, format: str = "WORD") -> View:
    """In row-major order, over all of a buffer, or of a new piece of scratch memory."""
    strides, count = [], 1
    for size in reversed(shape):
        strides.append(count)
        count *= size
    return View(buffer or Buffer(4 * count), shape, tuple(reversed(strides)), format)


def broadcast_shape(*shapes: Shape) -> Shape:
    """As `np.broadcast_shapes`, which would be a tenth of a recording's time."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size != 1:
                if result[axis] not in (1, size):
                    raise ValueError(f"{shapes} do not broadcast")
                result[axis] = size
    return tuple(result)


def resolved(shape: Sequence[int], count: int) -> Shape:
    """A shape for `count` elements, with any -1 worked out."""
    rest = count // max(abs(math.prod(shape)), 1)
    sizes = tuple(rest if size == -1 else size for size in shape)
    if math.prod(sizes) != count or min(sizes, default=1) < 1 or shape.count(-1) > 1:
        raise ValueError(f"{count} elements do not fit the shape {list(shape)}")
    return sizes
