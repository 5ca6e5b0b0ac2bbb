"""Perplexity on a text."""

import math
from dataclasses import dataclass

import numpy as np

from bundle_spec.metrics import log_softmax
from bundle_spec.progress import tracked
from coreml_model_kit.runtime import LONGEST_TOKEN
from llm_coreml.runtime.pipeline import Pipeline
from mlprogram import InputError


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """`tokens` counts those that were predicted: all but the first of each window."""

    tokens: int
    window: int
    perplexity: float


def evaluate(
    pipeline: Pipeline, text: str, *, window: int | None = None, limit: int | None = None
) -> Evaluation:
    """In windows that do not overlap, by default of the shortest context, up to `limit` tokens."""
    window, prefix = window or pipeline.contexts[0], pipeline.encode("")
    ids = pipeline.encode(text[: limit * LONGEST_TOKEN] if limit else text)[len(prefix) :][:limit]
    losses, step = list[float](), max(window - len(prefix), 1)
    for start in tracked(range(0, len(ids), step), "Scoring"):
        part = prefix + ids[start : start + step]
        rows = zip(pipeline.logits(part), part[1:], strict=False)
        losses += [-log_softmax(row)[following] for row, following in rows]
    if not losses:
        raise InputError("The text is too short: it leaves no token to predict.")
    return Evaluation(tokens=len(losses), window=window, perplexity=math.exp(np.mean(losses)))
