"""The head's inputs on some texts, from the weights as the bundle stores them."""

import hashlib
import logging
import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bundle_spec import Draft, Session
from coreml_model_kit.converter import layers, save_package
from coreml_model_kit.llm_names import FULL, HIDDEN, HIDDEN_OUT, POSITION, SLIDING
from gemma_ru_coreml import contract
from gemma_ru_coreml.converter.chunk import Chunk
from gemma_ru_coreml.converter.config import Config
from gemma_ru_coreml.converter.gemma4 import Gemma4
from gemma_ru_coreml.converter.sidecars import rope_tables
from mlprogram.internal import Allowance, Stepper
from mlprogram.types import Array

_LONGEST_TEXT = 512
_SAMPLES_PER_INPUT = 2

_log = logging.getLogger(__name__)


def text_shape(config: Config) -> tuple[int, int]:
    """How many texts to calibrate on, and the length of each."""
    length = min(_LONGEST_TEXT, config.max_position_embeddings)
    return max(2, math.ceil(_SAMPLES_PER_INPUT * config.hidden_size / length)), length


class Calibration:
    """Takes texts of one length through each chunk while that chunk's weights are in memory.

    Each text is one call of a function made for it, so the head is the same whatever the bundle's
    context and prefill are. The draft must have its tables already.
    """

    def __init__(
        self, draft: Draft, config: Config, layout: contract.Layout, ids: list[list[int]]
    ) -> None:
        texts = np.array(ids)
        self._folder, self._length = draft.folder, texts.shape[1]
        sidecars = draft.manifest["sidecars"]
        tables = Session(draft.folder, layout=lambda d: d.manifest.update({"sidecars": sidecars}))
        paths = {name: layout.table_paths(name)["values"] for name in contract.TABLES}
        shared = _positions(config, self._length)
        self._values = [
            shared | {name: tables.read_rows(path, text)[None] for name, path in paths.items()}
            for text in texts
        ]
        digest = hashlib.sha256(texts.astype("<i4").tobytes()).hexdigest()
        self.record: dict[str, Any] = {"source": "built-in", "tokens": texts.size, "sha256": digest}

    def run(self, chunk: Chunk, model: Gemma4) -> None:
        _log.info("Running it on %d tokens, to calibrate the head", self.record["tokens"])
        function = replace(chunk, context=self._length).function(model, self._length)
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            save_package(path := Path(folder) / "chunk.mlpackage", function, optimize=False)
            # An op at a time: in fp32, a whole chunk would take four times the build's memory.
            runner = Stepper(path, None, "numpy", Allowance())
            for values in self._values:
                inputs = {name: values[name] for name in runner.signature.inputs}
                values |= runner.predict(inputs, runner.make_state())
                values[HIDDEN] = values[HIDDEN_OUT]

    @property
    def hidden(self) -> Array:
        """[tokens, hidden], once the last chunk has run."""
        return np.concatenate([values[HIDDEN][0] for values in self._values])


def _positions(config: Config, length: int) -> dict[str, Array]:
    """The masks and rotations of a call that starts at 0 and fills the context."""
    inputs: dict[str, Array] = {POSITION: np.zeros(1, np.int32)}
    age = (np.arange(length)[:, None] - np.arange(length))[None, None]
    for kind, window in ((FULL, length), (SLIDING, config.sliding_window)):
        inputs[kind.mask] = np.float32(layers.MASKED) * ((age < 0) | (age >= window))
        for name, table in zip(kind.rotation, rope_tables(config, kind, length), strict=True):
            inputs[name] = table[None, None]
    return inputs
