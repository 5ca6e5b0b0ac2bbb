"""Choosing a token from logits, in steps that a port to another language can repeat exactly."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from mlprogram import InputError, NotFiniteError
from mlprogram.types import Array

_MANY = 1024


def seeded(seed: int) -> np.random.Generator:
    if not isinstance(seed, Integral) or seed < 0:
        raise InputError(f"--seed: expected a whole number from 0 up, found {seed}.")
    return np.random.Generator(np.random.PCG64(seed))


def _best_first(scores: Array) -> Array:
    """Ties keep their order. A stable sort of a vocabulary would take as long as a step."""
    if len(scores) < _MANY:
        return np.argsort(-scores, kind="stable")
    order = np.argsort(-scores)
    ranked = scores[order]
    order[1:] += np.cumsum(ranked[1:] != ranked[:-1]) * len(scores)
    return np.sort(order) % len(scores)


@dataclass(frozen=True, kw_only=True)
class Sampler:
    """Penalty, temperature, top-k, then top-p, in float64.

    A `temperature` of 0 is greedy, and a `top_k` of 0 keeps every token.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        for name, holds, expected in (
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", isinstance(self.top_k, Integral) and self.top_k >= 0, "0 or a count"),
            ("top_p", 0 < self.top_p <= 1, "above 0, and at most 1"),
            ("repetition_penalty", 0 < self.repetition_penalty < math.inf, "above 0"),
        ):
            if not holds:
                raise InputError(f"Expected {name} to be {expected}; found {getattr(self, name)}.")

    def distribution(self, logits: Array, history: Collection[int] = ()) -> tuple[Array, Array]:
        """The ids that can be drawn, the likeliest first and ties by id, and their probabilities.

        logits: [vocabulary], where -inf bans an id. Each id in `history` is penalised once.
        """
        scores = logits.astype(np.float64)
        if len(history):
            seen, penalty = np.fromiter(history, np.intp), self.repetition_penalty
            scores[seen] = np.where(
                scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty
            )
        if not np.isfinite(best := scores.max()):
            raise NotFiniteError(
                "The model's logits are NaN or infinite. Try --compute-units cpuOnly."
            )
        if self.temperature == 0:
            return np.array([scores.argmax()]), np.ones(1)

        count = min(self.top_k or len(scores), len(scores))
        ids = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
        ids = ids[_best_first(scores[ids])[:count]]
        with np.errstate(over="ignore"):
            weights = np.exp((scores[ids] - best) / self.temperature)
        totals = np.cumsum(weights)
        kept = np.searchsorted(totals, self.top_p * totals[-1]) + 1  # the one that crosses stays
        return ids[:kept], weights[:kept] / totals[kept - 1]

    def draw(
        self, logits: Array, random: np.random.Generator, history: Collection[int] = ()
    ) -> int:
        """One uniform number against the cumulative probabilities. Greedy takes none."""
        ids, probabilities = self.distribution(logits, history)
        if self.temperature == 0:
            return int(ids[0])
        return int(ids[np.searchsorted(np.cumsum(probabilities[:-1]), random.random(), "right")])


@dataclass(frozen=True, kw_only=True)
class MinPSampler(Sampler):
    """Last, it drops each token whose probability is below `min_p` times the likeliest's.

    No bundle asks an app for this step, so the test vectors of `Sampler` leave it out.
    """

    min_p: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.min_p <= 1:
            raise InputError(f"Expected min_p to be from 0 to 1; found {self.min_p}.")

    def distribution(self, logits: Array, history: Collection[int] = ()) -> tuple[Array, Array]:
        ids, probabilities = super().distribution(logits, history)
        if not self.min_p:
            return ids, probabilities
        kept = np.count_nonzero(probabilities >= self.min_p * probabilities[0])
        return ids[:kept], probabilities[:kept] / probabilities[:kept].sum()
