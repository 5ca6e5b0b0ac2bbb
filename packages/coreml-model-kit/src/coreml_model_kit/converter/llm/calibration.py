"""Compresses a language model a block at a time, on the inputs that each matrix gets from texts."""

import hashlib
import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from bundle_spec import Draft
from coreml_model_kit.converter.compression.feedback import Inputs
from coreml_model_kit.converter.compression.forms import Matrix, to_dense
from coreml_model_kit.converter.compression.recipe import Recipe
from coreml_model_kit.converter.compression.rounding import compress
from coreml_model_kit.converter.compression.shelf import Shelf
from coreml_model_kit.converter.llm.harm import Harms
from coreml_model_kit.converter.llm.head import head_weight
from coreml_model_kit.converter.llm.network import Network
from coreml_model_kit.converter.llm.writing import write_texts
from coreml_model_kit.llm_names import CALIBRATION_IDS, LM_HEAD
from mlprogram.types import Array

_HELD_OUT = 2  # texts, to measure harm on
_ENOUGH_AT_8_BITS = 24  # texts; errors so small gain little from more, which take twice as long

_log = logging.getLogger(__name__)


class Compressor:
    """Serves a model's matrices in their stored forms. Until it is calibrated, it simply rounds.

    Each is first multiplied by its `factor`, and has its inputs rotated in blocks of its `block`.
    The head has 8 bits at any narrower width: no matrix does more harm for each byte saved.
    """

    def __init__(
        self,
        network: Network,
        bits: float,
        shelf: Shelf,
        *,
        factor: Callable[[str], float],
        block: Callable[[str], int],
    ) -> None:
        shapes = network.weights.shapes.items()
        self.recipe = Recipe(bits, {n: s for n, s in shapes if n.startswith("layers.") and s[1:]})
        self.weights, self._network, self._shelf = network.weights, network, shelf
        self._factor, self._block = factor, block
        self._calibration: Mapping[str, object] | None = None
        self._own_texts: Array | None = None
        self._hidden: Array | None = None

    def matrix(self, name: str) -> Matrix:
        if self._calibration:
            return self.recipe.note(name, self._shelf[name, self.recipe.widths[name]])
        weight = self.weights.read(name) * self._factor(name)
        return self.recipe.store(name, weight, block=self._block(name))

    def head(self, rows: Array) -> Matrix:
        bits = 16 if self.recipe.bits == 16 else 8
        head = head_weight(self.weights.rows(LM_HEAD, rows), bits, self._hidden)
        return self.recipe.note(LM_HEAD, head)

    def calibrate_on_own_texts(self, prompts: Array, known: int) -> None:
        """The arguments are as for `write_texts`."""
        self._own_texts = write_texts(self._network, self._enough(prompts), known, self._shelf)
        self.calibrate(self._own_texts, "self")

    def calibrate(self, ids: Array, source: str) -> None:
        """On texts [texts, T]. Each matrix is rounded to every width that it may get."""
        network, harms, ids = self._network, None, self._enough(ids)
        digest = hashlib.sha256(ids.astype("<i4").tobytes()).hexdigest()
        record = {"source": source, "tokens": ids.size, "sha256": digest}
        if len(self.recipe.choices) > 1:
            ids, harms = ids[:-_HELD_OUT], Harms(network, ids[-_HELD_OUT:])
        h = network.embed(ids)
        for number, block in enumerate(network.blocks, 1):
            _log.info("Compressing block %d of %d: %s", number, len(network.blocks), block)
            exact = dict[str, Array]()
            h = network.run(block, h, partial(self._round_and_multiply, exact, []))
            if harms:
                narrowest = {name: self._shelf[name, self.recipe.choices[0]] for name in exact}
                harms.add(
                    block, exact, {n: to_dense(m) / self._factor(n) for n, m in narrowest.items()}
                )
        if harms:
            self.recipe.choose(harms.measure())
        self._hidden, self._calibration = network.finish(h), record

    def record(self, draft: Draft) -> None:
        """The model's own texts go into the bundle. A person's file leaves only its digest."""
        self.recipe.record(draft, self._calibration)
        if self._own_texts is not None:
            draft.add_sidecar(CALIBRATION_IDS, self._own_texts.astype(np.int32))

    def _enough(self, texts: Array) -> Array:
        return texts[:: max(len(texts) // _ENOUGH_AT_8_BITS, 1)] if self.recipe.bits == 8 else texts

    def _round_and_multiply(
        self, exact: dict[str, Array], last: list[tuple[Array, Inputs]], name: str, x: Array
    ) -> Array:
        if not last or last[0][0] is not x:
            last[:] = [(x, Inputs(x))]
        exact[name] = self.weights.read(name)
        weight, inputs, block = exact[name] * self._factor(name), last[0][1], self._block(name)
        for bits in self.recipe.choices:
            self._shelf[name, bits] = compress(weight, bits, inputs, block=block, name=name)
        return x @ exact[name].T


@contextmanager
def temporary_shelf(draft: Draft) -> Iterator[Shelf]:
    """On the bundle's own disk: the system's temporary folder may be in memory."""
    with tempfile.TemporaryDirectory(dir=draft.path("shelf").parent) as folder:
        yield Shelf(Path(folder))
