"""Compresses a language model a block at a time, on the inputs that each matrix gets from texts."""

import hashlib
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from bundle_spec import Draft
from bundle_spec.progress import tracked
from coreml_model_kit.converter.compression.disk_cache import DiskCache
from coreml_model_kit.converter.compression.forms import Matrix, to_dense
from coreml_model_kit.converter.compression.gptq import Inputs
from coreml_model_kit.converter.compression.recipe import Recipe
from coreml_model_kit.converter.compression.rounding import compress
from coreml_model_kit.converter.llm.architecture import Architecture, Block
from coreml_model_kit.converter.llm.forward import Forward, Stream, product
from coreml_model_kit.converter.llm.head import head_weight
from coreml_model_kit.converter.llm.own_texts import write_texts
from coreml_model_kit.converter.llm.sensitivity import Sensitivity
from coreml_model_kit.llm_names import CALIBRATION_IDS, LM_HEAD, SUCCESSORS
from mlprogram.types import Array

_HELD_OUT = 2  # texts, to measure sensitivity on
_ENOUGH_AT_8_BITS = 24  # texts; errors so small gain little from more, which take twice as long


class Compressor:
    """Serves a model's matrices in their stored forms. Until it is calibrated, it simply rounds."""

    def __init__(self, architecture: Architecture, recipe: Recipe, cache: DiskCache) -> None:
        self.architecture, self.recipe = architecture, recipe
        self._forward, self._cache = Forward(architecture), cache
        self._calibration: Mapping[str, object] | None = None
        self._sidecars: dict[str, Array] = {}
        self._hidden: Array | None = None

    def matrix(self, name: str) -> Matrix:
        if (key := (name, self.recipe.widths.get(name))) in self._cache:
            return self.recipe.note(name, self._cache[key])
        return self.recipe.store(name, self.architecture.matrix(name), block=self._block(name))

    def head(self, rows: Array, bits: int) -> Matrix:
        weight = head_weight(self.architecture.weights.rows(LM_HEAD, rows), bits, self._hidden)
        return self.recipe.note(LM_HEAD, weight)

    def calibrate_on_own_texts(self, prompts: Array, known: int) -> None:
        """The arguments are as for `write_texts`."""
        texts, successors = write_texts(self._forward, self._enough(prompts), known, self._cache)
        self._sidecars = {CALIBRATION_IDS: texts, SUCCESSORS: successors}
        self.calibrate(texts, "self")

    def calibrate(self, ids: Array, source: str, *, head_only: bool = False) -> None:
        """On texts [texts, T]. Each matrix is rounded to every width that it may get."""
        forward, sensitivity, ids = self._forward, None, self._enough(ids)
        digest = hashlib.sha256(ids.astype("<i4").tobytes()).hexdigest()
        self._calibration = {"source": source, "tokens": ids.size, "sha256": digest}
        if len(self.recipe.choices) > 1:
            ids, sensitivity = ids[:-_HELD_OUT], Sensitivity(forward, ids[-_HELD_OUT:])
        stream = forward.begin(ids)
        for block in tracked(forward.blocks, "Calibrating blocks"):
            if head_only:
                stream = forward.run(block, stream, forward.multiply)
                continue
            stream, exact = self._round_block(block, stream)
            if sensitivity:
                narrowest = self.recipe.choices[0]
                sensitivity.add(
                    block, exact, {n: to_dense(self._cache[n, narrowest]) for n in exact}
                )
        if sensitivity:
            self.recipe.choose(sensitivity.measure())
        self._hidden = forward.finish(stream)

    def record(self, draft: Draft) -> None:
        """The model's own texts go into the bundle. A person's file leaves only its digest."""
        self.recipe.record(draft, self._calibration)
        for path, values in self._sidecars.items():
            if values.size:
                draft.add_sidecar(path, values.astype(np.int32))

    def _enough(self, texts: Array) -> Array:
        return texts[:: max(len(texts) // _ENOUGH_AT_8_BITS, 1)] if self.recipe.bits == 8 else texts

    def _block(self, name: str) -> int:
        """A spike lies in one column, whose errors GPTQ can make up for only once it is spread."""
        is_rotated = self.recipe.bits < 8 or name in self.architecture.spiky
        return self.architecture.input_block(name) if is_rotated else 1

    def _round_block(self, block: Block, stream: Stream) -> tuple[Stream, dict[str, Array]]:
        """Returns the stream after the block, and the block's exact matrices."""
        exact: dict[str, Array] = {}
        last: tuple[Array, Inputs] | None = None  # matrices with one input share its statistics

        def round_and_multiply(name: str, x: Array) -> Array:
            nonlocal last
            if last is None or last[0] is not x:
                last = x, Inputs(x)
            exact[name] = weight = self.architecture.matrix(name)
            for bits in self.recipe.choices:
                rounded = compress(weight, bits, last[1], block=self._block(name), name=name)
                self._cache[name, bits] = rounded
            return product(x, weight)

        return self._forward.run(block, stream, round_and_multiply), exact


@contextmanager
def compressing(draft: Draft, architecture: Architecture, recipe: Recipe) -> Iterator[Compressor]:
    """Its cache is on the bundle's own disk: the system's temporary folder may be in memory."""
    with tempfile.TemporaryDirectory(dir=draft.path("cache").parent) as folder:
        yield Compressor(architecture, recipe, DiskCache(Path(folder)))
