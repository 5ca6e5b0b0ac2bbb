"""Word-level precision, recall and F1 on two files with one sentence on each line.

A correction is a run of typed words with what replaces it, and counts only if both are as in the
corrected file. Case, punctuation and ё are ignored, as the RUSpellRU corpus needs.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from bundle_spec.progress import tracked
from gemma_ru_coreml.contract import Flagger
from gemma_ru_coreml.runtime.document import read_pairs
from gemma_ru_coreml.runtime.flags import Flag
from gemma_ru_coreml.runtime.pipeline import Pipeline
from gemma_ru_coreml.runtime.words import align, find_words, fold
from mlprogram import InputError

_Correction = tuple[int, int, tuple[str, ...]]  # from and to which word, and the new words

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """`needed`, `made` and `correct` count corrections. A ratio of nothing is 0.

    `refused` counts lines that were too long for the context. They stand uncorrected.
    """

    lines: int
    refused: int
    needed: int
    made: int
    correct: int
    precision: float
    recall: float
    f1: float


def evaluate(
    pipeline: Pipeline,
    sources: Path,
    corrections: Path,
    *,
    flagger: Flagger = "dictionary",
    limit: int | None = None,
    encoding: str | None = None,
) -> Evaluation:
    pairs = read_pairs(sources, corrections, encoding)[:limit]
    return score(lambda text, flags: pipeline.proofread(text, flags=flags).text, pairs, flagger)


def score(
    proofread: Callable[[str, Sequence[Flag] | None], str],
    pairs: Sequence[tuple[str, str]],
    flagger: Flagger,
) -> Evaluation:
    """The oracle flags what the corrected line changes, which measures the model alone."""
    refused = needed = made = correct = 0
    for number, (typed, corrected) in enumerate(tracked(pairs, "Scoring"), 1):
        wanted, words = find_corrections(typed, corrected), find_words(typed)
        oracle = [(words[i].start, words[end - 1].end) for i, end, _ in wanted if end > i]
        try:
            output = proofread(typed, oracle if flagger == "oracle" else None)
        except InputError as error:
            _log.warning("Pair %d is left uncorrected. %s", number, error)
            output, refused = typed, refused + 1
        found = find_corrections(typed, output)
        needed += len(wanted)
        made += len(found)
        correct += len(found & wanted)
    return Evaluation(
        lines=len(pairs),
        refused=refused,
        needed=needed,
        made=made,
        correct=correct,
        precision=correct / max(made, 1),
        recall=correct / max(needed, 1),
        f1=2 * correct / max(made + needed, 1),
    )


def find_corrections(typed: str, corrected: str) -> set[_Correction]:
    source, target = ([fold(w.of(text)) for w in find_words(text)] for text in (typed, corrected))
    return {
        (old.start, old.stop, tuple(target[new.start : new.stop]))
        for old, new in align(source, target)
        if source[old.start : old.stop] != target[new.start : new.stop]
    }
