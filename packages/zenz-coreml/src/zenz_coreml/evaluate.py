"""Accuracy on a file in the format of AJIMEE-Bench."""

import logging
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from rapidfuzz.distance import Levenshtein

from bundle_spec import FileError
from bundle_spec.progress import tracked
from bundle_spec.strict_json import read_json
from mlprogram import InputError
from zenz_coreml.contract import LEGACY_ENCODINGS
from zenz_coreml.runtime.pipeline import Pipeline

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Item:
    """`stop_reason` is "refused" for an input that the bundle cannot take. It counts as wrong."""

    index: str
    has_context: bool
    output: str
    stop_reason: str
    correct: bool
    min_cer: float


@dataclass(frozen=True, kw_only=True)
class Scores:
    """Acc@1 is the share that match an accepted text exactly. MinCER is the mean, over items, of
    the least edit distance to an accepted text, divided by that text's length."""

    count: int
    acc_at_1: float
    min_cer: float


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    variant: str
    scores: dict[str, Scores]  # "all", "with_context" and "without_context", where there are any
    items: list[Item]


def evaluate(pipeline: Pipeline, path: Path, *, encoding: str | None = None) -> Evaluation:
    entries = _read(path, encoding)
    items = []
    for number, entry in enumerate(tracked(entries, "Converting"), 1):
        items.append(_convert(pipeline, str(entry.get("index", number)), entry))
    groups = {
        "all": items,
        "with_context": [item for item in items if item.has_context],
        "without_context": [item for item in items if not item.has_context],
    }
    scores = {
        name: Scores(
            count=len(group),
            acc_at_1=fmean(item.correct for item in group),
            min_cer=fmean(item.min_cer for item in group),
        )
        for name, group in groups.items()
        if group
    }
    return Evaluation(variant=pipeline.variant, scores=scores, items=items)


def _convert(pipeline: Pipeline, index: str, entry: dict[str, Any]) -> Item:
    context, accepted = entry.get("context_text") or "", [*map(_composed, entry["expected_output"])]
    try:
        conversion = pipeline.convert(entry["input"], left_context=context)
        output, stop_reason = _composed(conversion.text), str(conversion.stop_reason)
    except InputError as error:
        _log.warning("Item %s counts as wrong. %s", index, error)
        output, stop_reason = "", "refused"
    return Item(
        index=index,
        has_context=bool(context),
        output=output,
        stop_reason=stop_reason,
        correct=output in accepted,
        min_cer=min(Levenshtein.distance(output, text) / len(text) for text in accepted),
    )


def _composed(text: str) -> str:
    """Compose only kana with their voicing marks. Full NFC would replace kanji variants too."""
    return re.sub(".[\u3099\u309a]", lambda kana: unicodedata.normalize("NFC", kana[0]), text)


def _read(path: Path, encoding: str | None) -> list[dict[str, Any]]:
    entries = read_json(path, encoding=encoding, likely=LEGACY_ENCODINGS)
    if not isinstance(entries, list) or not entries:
        raise FileError(f"{path}: expected a list of items, as in AJIMEE-Bench.")
    for position, entry in enumerate(entries):
        accepted = entry.get("expected_output") if isinstance(entry, dict) else None
        texts = accepted if isinstance(accepted, list) else []
        if not texts or not all(text and isinstance(text, str) for text in texts):
            raise FileError(f"{path}#/{position}/expected_output: expected a list of texts.")
        for key, value in (
            ("input", entry.get("input")),
            ("context_text", entry.get("context_text") or ""),
        ):
            if not isinstance(value, str):
                raise FileError(f"{path}#/{position}/{key}: expected text, found {value!r}.")
    return entries
