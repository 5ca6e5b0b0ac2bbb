"""Masked diffusion: each step predicts every code, and keeps the few that it is surest of."""

import math
from collections.abc import Callable

import numpy as np

from mlprogram.types import Array
from omnivoice_coreml.runtime.bundle import Settings

MAX_STEPS = 64  # up to here, `times` matches torch bit for bit

Predict = Callable[[Array], tuple[Array, Array]]
"""From the codes so far to each cell's best code and its score. All are [codebooks, frames]."""


def times(steps: int, shift: float) -> list[float]:
    """In float32, as torch's `linspace` has them. In float64, some lengths get other counts."""
    index, stride = np.arange(steps + 1), float(np.float32(1 / steps))
    is_early = index < (steps + 1) // 2
    even = np.where(is_early, index * stride, 1 - (steps - index) * stride).astype(np.float32)
    return (shift * even / (1 + (shift - 1) * even)).tolist()


def reveal_counts(cells: int, steps: int, shift: float) -> list[int]:
    """How many of `cells` codes each step settles."""
    counts, left = [], cells
    for share in np.diff(times(steps, shift))[:-1]:
        counts.append(min(math.ceil(cells * share), left))
        left -= counts[-1]
    return [*counts, left]


def unmask(
    predict: Predict, frames: int, steps: int, settings: Settings, random: np.random.Generator
) -> Array:
    """Codes [codebooks, frames], from nothing but masks."""
    codes = np.full((settings.codebooks, frames), settings.mask_id, np.int32)
    penalties = settings.layer_penalty * np.arange(settings.codebooks, dtype=np.float32)[:, None]
    for count in filter(None, reveal_counts(codes.size, steps, settings.t_shift)):
        best, scores = predict(codes)
        ranks = scores.astype(np.float32) - penalties
        if settings.position_temperature > 0:
            noise = -np.log(1e-10 - np.log(random.random(codes.shape, np.float32) + 1e-10))
            ranks = ranks / settings.position_temperature + noise
        ranks[codes != settings.mask_id] = -np.inf
        chosen = np.argsort(-ranks, axis=None, kind="stable")[:count]
        codes.flat[chosen] = best.flat[chosen]
    return codes
