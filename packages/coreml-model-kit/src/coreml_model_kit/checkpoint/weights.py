"""A language model's weights, read a few at a time, with an adapter merged in."""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import numpy as np

from coreml_model_kit.checkpoint.lora import Adapter
from coreml_model_kit.checkpoint.tensors import Tensors
from coreml_model_kit.errors import CheckpointError
from coreml_model_kit.llm_names import LM_HEAD, TOKENS
from mlprogram.types import Array, Shape

_ROWS_AT_ONCE = 2048
_TOWERS = {"vision_tower", "audio_tower", "embed_vision", "embed_audio", "multi_modal_projector"}
# The text model's place in the whole one differs by class, and by the release that saved it.
_PREFIX = re.compile(r"^(model\.|language_model\.)*")


class Weights:
    """The text model in a checkpoint that may have towers for images and sound too.

    `shapes` names its tensors without any prefix. The head is among them, tied or not. `dead` names
    those that a file may have, though nothing reads them.

    All are checked at once, so that a wrong checkpoint fails before minutes of work.
    """

    def __init__(
        self,
        folder: Path,
        shapes: Mapping[str, Shape],
        adapter: Path | None = None,
        *,
        is_tied: bool,
        dead: Collection[str] = (),
    ) -> None:
        def name_of(path: str) -> str | None:
            name = _PREFIX.sub("", path)
            return None if name in dead or is_in_tower(name) else name

        self.shapes = {**shapes, LM_HEAD: shapes[TOKENS]}
        self._adapter: Adapter | None = None
        self._tensors = tensors = Tensors(folder)
        tensors.skip("*.rotary_emb.inv_freq")  # older checkpoints store it
        found = {name_of(path): path for path in tensors.shapes}
        prefix = found.get(TOKENS, f"model.{TOKENS}").removesuffix(TOKENS)
        tensors.skip(*(f"*{tower}.*" for tower in _TOWERS), *(prefix + name for name in dead))
        self._stored = {name: prefix + name for name in shapes}
        self._stored[LM_HEAD] = found.get(LM_HEAD, prefix + TOKENS if is_tied else LM_HEAD)
        for name in self.shapes:
            self.read(name, slice(1))
        tensors.check_all_used()
        self._adapter = Adapter(adapter, self.shapes, name_of) if adapter else None

    def rows(self, name: str, kept: Array) -> Iterator[Array]:
        """The rows `kept`, in rising order, of a table: a block at a time, as float32."""
        for block in np.split(kept, np.flatnonzero(np.diff(kept // _ROWS_AT_ONCE)) + 1):
            first, last = int(block[0]), int(block[-1])
            yield self.read(name, slice(first, last + 1))[block - first]

    def read(self, name: str, rows: slice | None = None) -> Array:
        """As float32, merged."""
        if self._adapter and (whole := self._adapter.replacement(name, rows)) is not None:
            return whole
        weight = self._tensors.read(self._stored[name], self.shapes[name], rows)
        if weight.dtype.kind != "f":
            raise CheckpointError(
                f"{self._tensors.folder}: expected {name} in floats, found {weight.dtype}. "
                "Convert a checkpoint that is not quantized."
            )
        return self._adapter.merge(name, weight) if self._adapter else weight


def is_in_tower(path: str) -> bool:
    return not _TOWERS.isdisjoint(path.split("."))
