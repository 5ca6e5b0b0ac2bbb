"""A language model's weights, read a few at a time, with an adapter merged in."""

from collections.abc import Iterator, Mapping

import numpy as np

from coreml_model_kit.checkpoint.lora import Adapter
from coreml_model_kit.checkpoint.tensors import Tensors
from coreml_model_kit.errors import CheckpointError
from coreml_model_kit.llm_names import LM_HEAD, TOKENS
from mlprogram.types import Array, Shape

_ROWS_AT_ONCE = 2048


class Weights:
    """`shapes` names the tensors without their `prefix`. The head is among them, tied or not.

    All are checked at once, so that a wrong checkpoint fails before minutes of work.
    """

    def __init__(
        self, tensors: Tensors, shapes: Mapping[str, Shape], *, prefix: str, is_tied: bool
    ) -> None:
        self.adapter: Adapter | None = None
        self.shapes = {**shapes, LM_HEAD: shapes[TOKENS]}
        self._tensors = tensors
        self._stored = {name: prefix + name for name in shapes}
        self._stored[LM_HEAD] = prefix + TOKENS if is_tied and LM_HEAD not in tensors else LM_HEAD
        for name in self.shapes:
            self.read(name, slice(1))
        tensors.check_all_used()

    def rows(self, name: str, kept: Array) -> Iterator[Array]:
        """The rows `kept`, in rising order, of a table: a block at a time, as float32."""
        for block in np.split(kept, np.flatnonzero(np.diff(kept // _ROWS_AT_ONCE)) + 1):
            first, last = int(block[0]), int(block[-1])
            yield self.read(name, slice(first, last + 1))[block - first]

    def read(self, name: str, rows: slice | None = None) -> Array:
        """As float32, merged."""
        if self.adapter and (whole := self.adapter.replacement(name, rows)) is not None:
            return whole
        weight = self._tensors.read(self._stored[name], self.shapes[name], rows)
        if weight.dtype.kind != "f":
            raise CheckpointError(
                f"{self._tensors.folder}: expected {name} in floats, found {weight.dtype}. "
                "Convert a checkpoint that is not quantized."
            )
        return self.adapter.merge(name, weight) if self.adapter else weight
