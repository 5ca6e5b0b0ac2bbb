"""What a language model must say about itself, for the rest to calibrate it and write its graphs.

An architecture is written once, on `Tensor`s. While a package is being written, its code records
MIL ops. At any other time the same code computes in NumPy, which is how calibration runs it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from coreml_model_kit.converter.graph.tensor import Tensor
from coreml_model_kit.llm_names import LM_HEAD, Attention
from mlprogram.types import Array, Shape

ALL = slice(None)


class Source(Protocol):
    """A checkpoint's `Weights`, or a view of them."""

    @property
    def shapes(self) -> Mapping[str, Shape]: ...

    def read(self, name: str) -> Array: ...

    def rows(self, name: str, kept: Array) -> Iterator[Array]: ...


class Call(ABC):
    """One pass of some tokens through some blocks, in a graph or in NumPy.

    `values` has the graph's inputs by name, and whatever earlier blocks put there for later ones.
    The residual stream [texts, T, hidden] is under `HIDDEN`. A graph has one text.
    """

    values: dict[str, Tensor]

    @abstractmethod
    def linear(
        self,
        name: str,
        x: Tensor,
        bias: Array | None = None,
        rows: slice = ALL,
        columns: slice = ALL,
    ) -> Tensor:
        """x times the matrix `name`, or times one of its `parts`."""

    @abstractmethod
    def store(self, state: str, *new: Tensor) -> list[Tensor]:
        """Cache a layer's new rows, such as its keys and values, and return all rows of each.

        Each is [texts, kv heads, T, size], and takes one slot of the state.
        """

    def vector(self, name: str, values: Array) -> Array:
        """A gain or a bias, as this call holds it: a graph has it in fp16."""
        return values

    def parts(self, width: int) -> list[slice]:
        """The pieces in which to compute an axis that a later matrix sums over."""
        return [ALL]

    def watch(self, name: str, x: Tensor) -> Tensor:
        """Shows x to whoever is measuring activations, and returns it."""
        return x


class Block(NamedTuple):
    """A part of a layer that adds to the residual stream, such as `layers.3.mlp`.

    `writer` is the matrix whose product is added to the stream as it is, if there is one.
    """

    name: str
    layer: int
    run: Callable[[Call], None]
    writer: str | None = None


class Architecture(ABC):
    weights: Source
    blocks: Sequence[Block]
    tables: Mapping[str, str]  # for each input that is a row of a table, that table's name
    windows: Mapping[str, int | None]  # for each mask, how many keys a token sees; None for all
    logit_cap: float | None
    borders: Collection[int] = ()  # the layers at which a new chunk must begin
    spiky: Collection[str] = ()  # the matrices whose input is far larger for a few tokens

    @abstractmethod
    def rope_tables(self, positions: int) -> Mapping[Attention, tuple[Array, Array]]:
        """cos and sin, [positions, head size], for each kind of layer that uses them."""

    @abstractmethod
    def inputs(self, layers: range, tokens: int, context: int) -> dict[str, Shape]:
        """The fp16 inputs of a chunk of these layers."""

    @abstractmethod
    def states(self, layers: range, context: int) -> dict[str, Shape]:
        """Its caches, each [slots, kv heads, context, size]."""

    @abstractmethod
    def embed(self, call: Call) -> None:
        """Take the rows of the `tables` out of the call's values, and start the stream."""

    @abstractmethod
    def finish(self, call: Call) -> Tensor:
        """The head's input, as upstream has it."""

    @abstractmethod
    def input_block(self, name: str) -> int:
        """Below 8 bits, or if it is `spiky`, a matrix's input is rotated in blocks of this size.

        1 leaves it as it is.
        """

    def matrix(self, name: str) -> Array:
        """The float32 [rows, columns] that `Call.linear` multiplies by."""
        return self.weights.read(name)

    def as_token_rows(self, head_rows: Array) -> Array:
        """The linear map that would give the token table from the head, if the two are tied."""
        return head_rows

    @property
    def matrices(self) -> dict[str, Shape]:
        """All but the tables and the head."""
        others = (*self.tables.values(), LM_HEAD)
        shapes = self.weights.shapes.items()
        return {name: shape for name, shape in shapes if len(shape) == 2 and name not in others}
