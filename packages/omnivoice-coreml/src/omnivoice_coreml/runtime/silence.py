"""Upstream's silence removal, which works on 16-bit samples in blocks of 10 ms."""

import numpy as np

from mlprogram.types import Array

_FULL_SCALE = 32768
_AUDIBLE = 104  # the least whole RMS above -50 dB of full scale


def to_blocks(audio: Array, rate: int) -> Array:
    """float [samples] -> int16 [blocks, samples]. Less than a block at the end is dropped."""
    size = rate // 100
    whole = audio[: len(audio) // size * size] * _FULL_SCALE
    return whole.clip(-_FULL_SCALE, _FULL_SCALE - 1).astype(np.int16).reshape(-1, size)


def from_blocks(blocks: Array) -> Array:
    return blocks.reshape(-1).astype(np.float32) / _FULL_SCALE


def shorten_pauses(blocks: Array, window: int) -> Array:
    """A pause is where `window` blocks are silent. As many are kept on each side of speech."""
    if len(blocks) < window:
        return blocks
    is_pause = _any_within(np.pad(_silent(blocks, window), window - 1), window)
    return blocks[_any_within(np.pad(~is_pause, window), 2 * window + 1)]


def trim(blocks: Array, *, lead: int | None = None, trail: int | None = None) -> Array:
    """Leave only this many silent blocks at either end. Pure silence gives no blocks."""
    audible = np.flatnonzero(~_silent(blocks, 1))
    if not len(audible):
        return blocks[:0]
    start = 0 if lead is None else max(audible[0] - lead, 0)
    return blocks[start : None if trail is None else audible[-1] + 1 + trail]


def last_safe_cut(blocks: Array, window: int) -> int:
    """The last block that no pause can span, or 0. The two sides can be processed apart."""
    if len(blocks) < 2 * window:
        return 0
    safe = np.flatnonzero(~_any_within(_silent(blocks, window), window + 1))
    return int(safe[-1]) + window if len(safe) else 0


def _silent(blocks: Array, window: int) -> Array:
    """Whether each run of `window` blocks is silent."""
    energies = np.square(blocks, dtype=np.int64).sum(axis=1)
    return _sums(energies, window) < _AUDIBLE**2 * window * blocks.shape[1]


def _any_within(flags: Array, window: int) -> Array:
    return _sums(flags, window) > 0


def _sums(values: Array, window: int) -> Array:
    totals = np.concatenate([[0], np.cumsum(values)])
    return totals[window:] - totals[:-window]
