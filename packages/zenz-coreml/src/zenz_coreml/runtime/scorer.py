"""Logits for a sequence of ids, computing as little as the graph allows."""

from collections.abc import Sequence

import numpy as np

from mlprogram import Feature, InputError, Model
from mlprogram.types import Array
from zenz_coreml.contract import ATTENTION_MASK, INPUT_IDS, KEY_CACHE, LOGITS


class Scorer:
    """Runs the stateless graph: the whole sequence, every time."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.context = _longest(model.signature.inputs[INPUT_IDS])
        self.computed_tokens = 0

    def logits(self, ids: Sequence[int], first: int) -> Array:
        """The rows from `first` on: [len(ids) - first, vocabulary]. Row i predicts id i + 1."""
        if len(ids) > self.context:
            raise InputError(
                f"Expected at most {self.context} tokens, this bundle's context; found {len(ids)}. "
                "Convert a shorter text, or build with a larger --context."
            )
        return self._rows(list(ids), first)

    def reset(self) -> None:
        """Forget what is cached."""

    def _rows(self, ids: list[int], first: int) -> Array:
        self.computed_tokens += len(ids)
        return self._model.predict({INPUT_IDS: np.array([ids], np.int32)})[LOGITS][0, first:]


class CachedScorer(Scorer):
    """Runs a stateful graph, keeping the prefix that a sequence shares with the last one.

    The published graph cannot rewind, and returns only its last row. So it gets one token a call,
    and a new state whenever the sequence does not simply grow.
    """

    def __init__(self, model: Model, *, can_rewind: bool) -> None:
        super().__init__(model)
        self._can_rewind = can_rewind
        self._tokens_per_call = self.context if can_rewind else 1
        self._mask_length = _longest(model.signature.inputs[ATTENTION_MASK])
        cache_shape = model.signature.states[KEY_CACHE].shape or ()
        self.context = cache_shape[-2]
        self.reset()

    def reset(self) -> None:
        self._state = self._model.make_state()
        self._cached: list[int] = []

    def _rows(self, ids: list[int], first: int) -> Array:
        pairs = zip(self._cached, ids[:first], strict=False)
        differing = (position for position, (old, new) in enumerate(pairs) if old != new)
        start = next(differing, min(len(self._cached), first))
        if start < len(self._cached) and not self._can_rewind:
            self.reset()
            start = 0
        del self._cached[start:]  # before the calls, so that an interrupt leaves nothing stale
        blocks = range(start, len(ids), self._tokens_per_call)
        rows = [self._extend(ids[begin : begin + self._tokens_per_call]) for begin in blocks]
        return np.concatenate(rows)[first - start :]

    def _extend(self, block: list[int]) -> Array:
        inputs = call_inputs(block, len(self._cached), self._mask_length)
        logits = self._model.predict(inputs, state=self._state)[LOGITS]
        self._cached += block
        self.computed_tokens += len(block)
        return logits[0]


def call_inputs(block: Sequence[int], start: int, mask_length: int) -> dict[str, Array]:
    """A stateful call that puts `block` at `start`. One mask width spares Core ML a reshape."""
    mask = np.zeros((1, mask_length), np.int32)
    mask[0, : start + len(block)] = 1
    return {INPUT_IDS: np.array([block], np.int32), ATTENTION_MASK: mask}


def open_scorer(model: Model, *, can_rewind: bool = True) -> Scorer:
    return CachedScorer(model, can_rewind=can_rewind) if model.signature.states else Scorer(model)


def _longest(feature: Feature) -> int:
    """The greatest length of an input [1, length]."""
    if feature.ranges:
        return feature.ranges[1][1] or 1
    return max(shape[1] for shape in feature.enumerated or [feature.shape or (1, 1)])
