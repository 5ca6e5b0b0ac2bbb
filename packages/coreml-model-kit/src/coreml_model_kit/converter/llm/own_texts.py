"""The model writes the texts that it is calibrated on."""

from collections import Counter, defaultdict

import numpy as np

from bundle_spec.progress import tracked
from coreml_model_kit.converter.compression.disk_cache import DiskCache
from coreml_model_kit.converter.compression.forms import Quantized
from coreml_model_kit.converter.compression.rounding import quantize
from coreml_model_kit.converter.llm.forward import Forward, Past
from coreml_model_kit.converter.llm.head import head_weight
from coreml_model_kit.llm_names import ANY_TOKEN, LM_HEAD, SUCCESSORS_KEPT
from coreml_model_kit.soft_cap import soft_cap
from mlprogram.types import Array

_LEAST_THOUSANDTHS = 20
_CACHED_ELEMENTS = 2**21


def write_texts(
    forward: Forward, prompts: Array, known: int, cache: DiskCache
) -> tuple[Array, Array]:
    """An 8-bit copy of the model replaces each -1 in `prompts` [texts, T] by an id below `known`.

    It goes on past the end of its turn, and so writes the user's next turn too. Returns the texts,
    and a table of what the model predicted on the way, to seed a runtime's guesses.
    """
    ids, length, weights = prompts.copy(), prompts.shape[1], forward.architecture.weights
    for name in forward.architecture.matrices:
        cache[name] = quantize(forward.architecture.matrix(name))
    spoken = min(known, weights.shapes[LM_HEAD][0])
    cache[LM_HEAD] = head_weight(weights.rows(LM_HEAD, np.arange(spoken)), 8)

    def multiply(name: str, x: Array) -> Array:
        matrix = cache.mapped(name)
        assert isinstance(matrix, Quantized)
        step = max(
            _CACHED_ELEMENTS // x.shape[-1], 64
        )  # widened by parts, which stay in the CPU's cache
        parts = np.split(matrix.values, range(step, len(matrix.values), step))
        columns = np.ascontiguousarray(x.reshape(-1, x.shape[-1]).T)
        y = np.concatenate([part.astype(np.float32) @ columns for part in parts])
        scaled = np.multiply(y.T, matrix.scales.astype(np.float32), order="C")
        return scaled.reshape(*x.shape[:-1], -1)

    predictions = _Predictions()
    past, random = Past(length), np.random.Generator(np.random.PCG64(0))
    for position in tracked(
        range((prompts >= 0).sum(1).min(), length), "Writing calibration texts"
    ):
        hidden = forward.hidden(ids[:, past.count : position], multiply, past)
        logits = soft_cap(multiply(LM_HEAD, hidden[:, -1]), forward.architecture.logit_cap)
        predictions.add(ids[:, max(position - 2, 0) : position], logits)
        totals = np.exp(logits - logits.max(1, keepdims=True)).cumsum(1)
        drawn = (totals < random.random((len(ids), 1), np.float32) * totals[:, -1:]).sum(1)
        ids[:, position] = np.where(ids[:, position] < 0, drawn, ids[:, position])
    cache.clear()
    return ids, predictions.table()


class _Predictions:
    def __init__(self) -> None:
        self._sums = defaultdict[tuple[int, int], Counter[int]](Counter)
        self._cases = Counter[tuple[int, int]]()

    def add(self, endings: Array, logits: Array) -> None:
        """The last one or two ids of each text [texts, 2], and the logits after them."""
        best = np.argpartition(logits, -SUCCESSORS_KEPT)[:, -SUCCESSORS_KEPT:]
        weights = np.exp(logits - logits.max(1, keepdims=True))
        thousandths = 1000 * np.take_along_axis(weights, best, 1) / weights.sum(1, keepdims=True)
        for ending, ids, shares in zip(
            endings.tolist(), best, thousandths.astype(int), strict=True
        ):
            for key in ((ending[0], ending[-1]), (ANY_TOKEN, ending[-1])):
                self._sums[key].update(dict(zip(ids.tolist(), shares.tolist(), strict=True)))
                self._cases[key] += 1

    def table(self) -> Array:
        """int32 [entries, 4]: two ids, a successor, and its mean probability in thousandths."""
        entries = [
            (*key, id, total // self._cases[key])
            for key, sums in sorted(self._sums.items())
            for id, total in sums.most_common(SUCCESSORS_KEPT)
            if total >= _LEAST_THOUSANDTHS * self._cases[key]
        ]
        return np.array(entries, np.int32).reshape(-1, 4)
