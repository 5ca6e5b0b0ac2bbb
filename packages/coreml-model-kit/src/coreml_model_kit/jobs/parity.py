"""Figures that say how close a bundle is to upstream, and the bounds that they must keep."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from bundle_spec.metrics import kl_divergence
from bundle_spec.spec import Comparison, Figure
from mlprogram.types import Array

NEAR_TIE = 0.25
"""A choice within this of upstream's best logit is a tie. It is fp16's step at logits of 256."""


@dataclass(frozen=True, kw_only=True)
class Bound:
    minimum: float | None = None
    maximum: float | None = None

    def holds(self, value: float) -> bool:
        """False for NaN."""
        low = -math.inf if self.minimum is None else self.minimum
        return low <= value <= (math.inf if self.maximum is None else self.maximum)


class Judgement(NamedTuple):
    """One subject's figures and their bounds, for `compare`."""

    figures: dict[str, float]
    bounds: dict[str, Bound]


# For each mean width: the greatest mean KL, and the least share of first choices that are the same
# or a tie. docs/build/compression.md has the figures of the trained models that these come from.
_LOGIT_BOUNDS = {3: (1.0, 0.45), 4: (0.35, 0.6), 6: (0.04, 0.8), 8: (0.01, 0.9), 16: (0.002, 0.95)}


def logit_bounds(bits: float) -> dict[str, Bound]:
    """For `LogitParity`'s figures. Between two widths, each bit lowers KL by the same factor."""
    widths, (most, least) = list(_LOGIT_BOUNDS), np.transpose(list(_LOGIT_BOUNDS.values()))
    kl, share = np.exp(np.interp(bits, widths, np.log(most))), np.interp(bits, widths, least)
    return {
        "mean_kl": Bound(maximum=float(f"{kl:.2g}")),
        "top1_or_tie": Bound(minimum=round(float(share), 2)),
    }


def precision_of(engine: str) -> Literal["fp16", "fp32"]:
    """What an engine computes an fp16 graph in, and so which bounds it can keep."""
    return "fp16" if engine in ("coreml", "numpy-fp16") else "fp32"


def compare(
    subject: str,
    figures: Mapping[str, float],
    bounds: Mapping[str, Bound],
    *,
    reference: str,
    engine: str,
) -> Comparison:
    """One row of a verification. A figure without a bound is recorded all the same."""
    recorded = {}
    for name, value in figures.items():
        recorded[name] = Figure(value=float(f"{value:.8g}") if math.isfinite(value) else None)
        bound = bounds.get(name, Bound())
        if bound.minimum is not None:
            recorded[name]["minimum"] = bound.minimum
        if bound.maximum is not None:
            recorded[name]["maximum"] = bound.maximum
    passed = all(bound.holds(figures[name]) for name, bound in bounds.items())
    return Comparison(
        subject=subject, reference=reference, engine=engine, figures=recorded, passed=passed
    )


class LogitParity:
    """Adds up teacher-forced rows of logits, keeping two numbers for each."""

    _ROWS_AT_ONCE = 64  # each is widened to float64 several times

    def __init__(self) -> None:
        self._divergences: list[Array] = []
        self._gaps: list[Array] = []

    def add(self, found: Array, expected: Array) -> None:
        """Both: [positions, vocabulary]."""
        if found.shape != expected.shape:
            raise ValueError(f"expected logits of shape {expected.shape}, found {found.shape}")
        for start in range(0, len(found), self._ROWS_AT_ONCE):
            ours, theirs = (each[start : start + self._ROWS_AT_ONCE] for each in (found, expected))
            with np.errstate(invalid="ignore"):
                self._divergences.append(kl_divergence(ours, theirs))
            chosen = theirs[np.arange(len(theirs)), ours.argmax(-1)]
            self._gaps.append(theirs.max(-1) - chosen)

    def figures(self) -> dict[str, float]:
        gaps = np.concatenate(self._gaps)
        return {
            "positions": len(gaps),
            "mean_kl": float(np.concatenate(self._divergences).mean()),
            "top1": float(np.mean(gaps == 0)),
            "top1_or_tie": float(np.mean(gaps <= NEAR_TIE)),
        }


def logit_figures(found: Array, expected: Array) -> dict[str, float]:
    """The figures of `LogitParity`, for one batch of rows."""
    parity = LogitParity()
    parity.add(found, expected)
    return parity.figures()
