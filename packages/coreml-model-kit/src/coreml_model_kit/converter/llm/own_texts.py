"""The model writes the texts that it is calibrated on."""

import tempfile
from collections import Counter, defaultdict
from functools import cache, partial
from pathlib import Path

import numpy as np

from bundle_spec.progress import Advance, progress
from coreml_model_kit.converter.compression.disk_cache import DiskCache
from coreml_model_kit.converter.compression.journal import Arrays, Journal
from coreml_model_kit.converter.compression.rounding import join_rows, quantize
from coreml_model_kit.converter.llm.forward import Forward, Multiply, Past
from coreml_model_kit.llm_names import ANY_TOKEN, LM_HEAD, SUCCESSORS_KEPT
from coreml_model_kit.soft_cap import soft_cap
from mlprogram.types import Array

_LEAST_THOUSANDTHS = 20
_CACHED_ELEMENTS = 2**21
_PAST_ELEMENTS = 6 * 2**27  # the keys and values of a batch: 3 GiB


def write_texts(forward: Forward, prompts: Array, known: int, journal: Journal) -> Arrays:
    """An 8-bit copy of the model replaces each -1 in `prompts` [texts, T] by an id below `known`.

    It goes on past the end of its turn, and so writes the user's next turn too. Returns the `ids`,
    and what the model predicted on the way, for `successors`.
    """
    model, length = forward.architecture, prompts.shape[1]
    layers = sorted({block.layer for block in model.blocks})
    past = sum(np.prod(s) for n in layers for s in model.states(range(n, n + 1), length).values())
    batches = np.array_split(prompts, min(-(-len(prompts) * past // _PAST_ELEMENTS), len(prompts)))
    with (
        tempfile.TemporaryDirectory(dir=journal.folder) as folder,
        progress("Writing calibration texts", len(batches)) as advance,
    ):
        copy = cache(partial(_narrow_copy, forward, known, DiskCache(Path(folder))))

        def write(number: int) -> Arrays:
            return _write(forward, copy(), batches[number], number, advance)

        written = [journal.once(f"texts {n}", partial(write, n)) for n in range(len(batches))]
    return {key: np.concatenate([each[key] for each in written]) for key in written[0]}


def _narrow_copy(forward: Forward, known: int, matrices: DiskCache) -> Multiply:
    weights = forward.architecture.weights
    for name in forward.architecture.matrices:
        matrices[name] = quantize(forward.architecture.matrix(name))
    spoken = np.arange(min(known, weights.shapes[LM_HEAD][0]))
    matrices[LM_HEAD] = join_rows([quantize(block) for block in weights.rows(LM_HEAD, spoken)])

    def multiply(name: str, x: Array) -> Array:
        matrix = matrices[name]
        # Widened by parts, which stay in the CPU's cache.
        step = max(_CACHED_ELEMENTS // x.shape[-1], 64)
        parts = np.split(matrix.values, range(step, len(matrix.values), step))
        columns = np.ascontiguousarray(x.reshape(-1, x.shape[-1]).T)
        y = np.concatenate([part.astype(np.float32) @ columns for part in parts])
        scaled = np.multiply(y.T, matrix.scales.astype(np.float32), order="C")
        return scaled.reshape(*x.shape[:-1], -1)

    return multiply


def _write(
    forward: Forward, multiply: Multiply, prompts: Array, seed: int, advance: Advance
) -> Arrays:
    ids, length = prompts.copy(), prompts.shape[1]
    past, random = Past(length), np.random.Generator(np.random.PCG64(seed))
    positions, predictions = range(min((prompts >= 0).sum(1).min(), length - 1), length), []
    for position in positions:
        hidden = forward.hidden(ids[:, past.count : position], multiply, past)
        logits = soft_cap(multiply(LM_HEAD, hidden[:, -1]), forward.architecture.logit_cap)
        odds = np.exp(logits - logits.max(1, keepdims=True))
        totals = odds.cumsum(1)
        texts, likely = np.nonzero(odds >= totals[:, -1:] * (_LEAST_THOUSANDTHS / 4000))
        thousandths = (1000 * odds[texts, likely] / totals[texts, -1]).astype(int)
        endings = ids[:, [max(position - 2, 0), position - 1]]
        predictions.append((endings, np.column_stack([endings[texts], likely, thousandths])))
        drawn = (totals < random.random((len(ids), 1), np.float32) * totals[:, -1:]).sum(1)
        ids[:, position] = np.where(ids[:, position] < 0, drawn, ids[:, position])
        advance(1 / len(positions))
    endings, predicted = map(np.concatenate, zip(*predictions, strict=True))
    return {"ids": ids, "endings": endings, "predicted": predicted}


def successors(written: Arrays, most: int) -> Array:
    """A table that seeds a runtime's guesses, from what `write_texts` returns.

    It is int32 [entries, 4]: two ids, a successor, and its mean probability in thousandths. If
    there are more than `most`, those stay that would have come true most often.
    """
    cases = Counter[tuple[int, int]]()
    for before, last in written["endings"].tolist():
        cases.update([(before, last), (ANY_TOKEN, last)])
    sums = defaultdict[tuple[int, int], Counter[int]](Counter)
    for before, last, id, thousandths in written["predicted"].tolist():
        sums[before, last][id] += thousandths
        sums[ANY_TOKEN, last][id] += thousandths
    entries = [
        (*key, id, total // cases[key], total)
        for key in sorted(sums)
        for id, total in sums[key].most_common(SUCCESSORS_KEPT)
        if total >= _LEAST_THOUSANDTHS * cases[key]
    ]
    table = np.array(entries, np.int32).reshape(-1, 5)
    return table[np.sort(np.argsort(-table[:, 4], kind="stable")[:most]), :4]
