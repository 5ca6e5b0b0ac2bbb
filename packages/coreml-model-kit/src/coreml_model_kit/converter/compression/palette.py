"""k-means palettes from a histogram.

An fp16 tensor has at most 65,536 distinct values, whatever its size. Counting them replaces
coremltools' sort, and merging close ones shrinks the exact solver's work twentyfold.
"""

import importlib

import numpy as np

from coreml_model_kit.converter.compression.forms import Palettized
from mlprogram.internal import import_coremltools
from mlprogram.types import Array

_FP16_VALUES = np.arange(2**16, dtype=np.uint16).view(np.float16)
_BINS = 1280  # five for each entry of the largest palette
_REFINEMENTS = 10
_CHUNK = 2**22  # NumPy widens indices to 64 bits, so large tensors go in pieces


def palettize(weight: Array, bits: int = 8) -> Palettized:
    """The fp16 palette with about the least squared error for a finite fp16 tensor."""
    chunks = _codes(weight)
    present, values, counts = _count(chunks)
    centres = _cluster(values, counts, 2**bits).astype(np.float16)
    palette = np.pad(centres, (0, 2**bits - len(centres)), mode="edge")
    index_of = np.zeros(2**16, np.uint8)
    index_of[present] = _nearest(centres.astype(np.float64), values)
    indices = np.concatenate([index_of[chunk] for chunk in chunks])
    return Palettized(indices.reshape(weight.shape), palette)


def fit_palette(weight: Array, bits: int) -> Array:
    """The entries alone, in rising order: float64 [2**bits]."""
    _, values, counts = _count(_codes(weight))
    centres = _cluster(values, counts, 2**bits)
    return np.pad(centres, (0, 2**bits - len(centres)), mode="edge")


def _codes(weight: Array) -> list[Array]:
    codes = np.ascontiguousarray(weight, np.float16).view(np.uint16).reshape(-1)
    return np.split(codes, range(_CHUNK, codes.size, _CHUNK))


def _count(chunks: list[Array]) -> tuple[Array, Array, Array]:
    """The codes that occur, in the order of their values; those values; and how often each does."""
    histogram = np.sum([np.bincount(chunk, minlength=2**16) for chunk in chunks], axis=0)
    present = np.flatnonzero(histogram)
    present = present[np.argsort(_FP16_VALUES[present], kind="stable")]
    return present, _FP16_VALUES[present].astype(np.float64), histogram[present]


def _cluster(values: Array, counts: Array, entries: int) -> Array:
    """Sorted centres for sorted, distinct values."""
    if len(values) <= entries:
        return values
    points, weights = _merge(values, counts, _bins(values, counts))
    import_coremltools()
    kmeans1d = importlib.import_module("coremltools._deps.kmeans1d")
    centres = np.array(kmeans1d.cluster(points, entries, weights=weights).centroids)
    for _ in range(_REFINEMENTS):  # Lloyd's steps win back most of what merging lost
        centres, _ = _merge(values, counts, _nearest(centres, values))
    return centres


def _bins(values: Array, counts: Array) -> Array:
    """A bin for each value. Bins crowd as the best centres do: by the cube root of the density."""
    if len(values) <= _BINS:
        return np.arange(len(values))
    gaps = np.cbrt(np.square(np.diff(values)) * (counts[1:] + counts[:-1]))
    for _ in range(_REFINEMENTS):  # an outlier needs one bin, however far out it is
        gaps = gaps.clip(max=gaps.sum() / _BINS)
    return np.floor(np.cumsum(np.append(0, gaps)) / gaps.sum() * _BINS)


def _merge(values: Array, counts: Array, groups: Array) -> tuple[Array, Array]:
    """The mean and the count of each run of equal `groups`."""
    starts = np.flatnonzero(np.diff(groups, prepend=groups[0] - 1))
    totals = np.add.reduceat(counts, starts)
    return np.add.reduceat(values * counts, starts) / totals, totals


def _nearest(centres: Array, values: Array) -> Array:
    return np.searchsorted((centres[1:] + centres[:-1]) / 2, values)
