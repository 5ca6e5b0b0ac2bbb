"""Runs an architecture in NumPy and fp32, a block at a time, on several texts of one length."""

from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np

from bundle_spec.progress import tracked
from coreml_model_kit.converter.graph.layers import MASKED
from coreml_model_kit.converter.graph.tensor import Tensor
from coreml_model_kit.converter.llm.architecture import ALL, Architecture, Block, Call
from coreml_model_kit.llm_names import HIDDEN
from mlprogram.types import Array

Stream = dict[str, Array]
"""What one block hands to the next, by name. Each array is [texts, ...]."""

Multiply = Callable[[str, Array], Array]
"""From a matrix's name and its input [..., columns], the product [..., rows]."""

Watch = Callable[[str, Array], None]


class Past:
    """The keys and values of the `count` positions so far, with room for `length`."""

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


class Forward:
    """`blocks` begins with the embedding, which may have matrices too."""

    def __init__(self, architecture: Architecture, watch: Watch | None = None) -> None:
        self.architecture, self._watch = architecture, watch
        self.blocks = [Block("embed", 0, architecture.embed), *architecture.blocks]
        rows = architecture.weights.rows
        self._row = cache(lambda table, id: next(rows(table, np.array([id])))[0])
        self._positions = lru_cache(1)(self._position_inputs)

    def begin(self, ids: Array) -> Stream:
        """ids: [texts, T]."""
        return {
            name: np.array([[self._row(table, id) for id in text] for text in ids.tolist()])
            for name, table in self.architecture.tables.items()
        }

    def run(
        self, block: Block, stream: Stream, multiply: Multiply, past: Past | None = None
    ) -> Stream:
        tokens = stream.get(HIDDEN, next(iter(stream.values()))).shape[1]
        given = self._positions(past.count if past else 0, tokens)
        call = _NumpyCall(given | stream, multiply, self._watch, block.name, past)
        block.run(call)
        return {name: x.variable for name, x in call.values.items() if name not in given}

    def finish(self, stream: Stream) -> Array:
        """[texts, T, hidden], the head's input."""
        return self.architecture.finish(_NumpyCall(stream, self.multiply, self._watch)).variable

    def hidden(
        self, ids: Array, multiply: Multiply | None = None, past: Past | None = None
    ) -> Array:
        """All of the above in turn."""
        stream = self.begin(ids)
        for block in tracked(self.blocks, "Running the model"):
            stream = self.run(block, stream, multiply or self.multiply, past)
        if past:
            past.count += ids.shape[1]
        return self.finish(stream)

    def multiply(self, name: str, x: Array) -> Array:
        """By the exact matrix."""
        return product(x, self.architecture.matrix(name))

    def _position_inputs(self, start: int, tokens: int) -> Stream:
        """Masks [1, 1, T, start + T], and the rows of cos and sin [1, 1, T, size]."""
        end, inputs = start + tokens, {}
        age = np.arange(start, end)[:, None] - np.arange(end)
        for name, window in self.architecture.windows.items():
            inputs[name] = np.where((age < 0) | (age >= (window or end)), MASKED, 0)
        for kind, tables in self.architecture.rope_tables(end).items():
            inputs |= {name: each[start:] for name, each in zip(kind.rotation, tables, strict=True)}
        return {name: each.astype(np.float32)[None, None] for name, each in inputs.items()}


def product(x: Array, matrix: Array) -> Array:
    """As one large product. NumPy would make a small one for each text."""
    return (x.reshape(-1, x.shape[-1]) @ matrix.T).reshape(*x.shape[:-1], len(matrix))


class _NumpyCall(Call):
    def __init__(
        self,
        values: Stream,
        multiply: Multiply,
        watch: Watch | None,
        block: str = "",
        past: Past | None = None,
    ) -> None:
        self.values = {name: Tensor(each) for name, each in values.items()}
        self._multiply, self._watch, self._block, self._past = multiply, watch, block, past

    def linear(
        self,
        name: str,
        x: Tensor,
        bias: Array | None = None,
        rows: slice = ALL,
        columns: slice = ALL,
    ) -> Tensor:
        y = Tensor(self._multiply(name, x.variable))
        return y if bias is None else y + bias

    def store(self, state: str, *new: Tensor) -> list[Tensor]:
        if not self._past:
            return list(new)
        return [
            Tensor(self._past.extend(f"{self._block}.{slot}", each.variable))
            for slot, each in enumerate(new)
        ]

    def watch(self, name: str, x: Tensor) -> Tensor:
        if self._watch:
            self._watch(name, x.variable)
        return x
