"""What calibration needs of an architecture: its forward pass in NumPy, one block at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np

from mlprogram.types import Array, Shape

Multiply = Callable[[str, Array], Array]
"""From a matrix's name and its input [tokens, columns], the product [tokens, rows]."""


class Source(Protocol):
    """A checkpoint's `Weights`, or a view of them."""

    @property
    def shapes(self) -> Mapping[str, Shape]: ...

    def read(self, name: str, rows: slice | None = None) -> Array: ...

    def rows(self, name: str, kept: Array) -> Iterator[Array]: ...


class Past:
    """The keys and values of the `count` positions before these, with room for `length`."""

    def __init__(self, length: int) -> None:
        self.count, self._length = 0, length
        self._held: dict[str, Array] = {}

    def extend(self, name: str, new: Array) -> Array:
        """[..., T, size] -> [..., count + T, size]."""
        if name not in self._held:
            self._held[name] = np.empty((*new.shape[:-2], self._length, new.shape[-1]), new.dtype)
        whole = self._held[name][..., : self.count + new.shape[-2], :]
        whole[..., self.count :, :] = new
        return whole


class Network(Protocol):
    """The stream `h` is float32 [texts, T, hidden]. Matrices that share an input get one array."""

    @property
    def weights(self) -> Source: ...

    @property
    def blocks(self) -> Sequence[str]: ...

    def embed(self, ids: Array) -> Array:
        """[texts, T] -> the stream."""

    def run(self, block: str, h: Array, multiply: Multiply, past: Past | None = None) -> Array:
        """The stream after a block."""

    def finish(self, h: Array) -> Array:
        """The head's input, as upstream has it."""

    def cap(self, logits: Array) -> Array:
        """From the head's logits to the model's."""
