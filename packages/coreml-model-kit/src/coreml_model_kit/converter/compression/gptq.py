"""GPTQ (Frantar et al., 2022): each column makes up for the errors of those rounded before it.

It has the form of QuIP's LDLQ (Chee et al., 2023), which needs one
Cholesky factor and no inverse.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from coreml_model_kit.converter.compression.rotation import in_blocks
from mlprogram.types import Array

_DAMPING = 0.01  # of the median input's mean square
_DOUBT = 2.0  # of each input's own, when there are as many samples as inputs
_CELLS = 2**15
_COLUMNS_BY_HAND = 8
_PANEL = 128


class Hessian(NamedTuple):
    """The factored Hessian of a product's error. In `order`, column k takes on `shares[k, j]` of
    the error of each earlier column j. The Hessian is `shares`ᵀ diag(`pivots`) `shares`."""

    order: Array
    shares: Array
    pivots: Array

    def solve(self, rows: Array) -> Array:
        """`rows` [rows, columns] times the Hessian's inverse."""
        x = np.ascontiguousarray(rows.T[self.order])
        _substitute(self.shares.T, x, is_lower=False)
        x /= self.pivots[:, None]
        _substitute(self.shares, x, is_lower=True)
        return x[np.argsort(self.order)].T


class Inputs:
    """`samples` [..., columns] of what a matrix multiplies. Matrices with one input share this."""

    def __init__(self, samples: Array) -> None:
        self.samples = samples.reshape(-1, samples.shape[-1]).astype(np.float32, copy=False)
        self._known: dict[int, tuple[Array | None, Hessian]] = {}

    def hessian(self, basis: Array | None) -> Hessian:
        """For a matrix whose inputs first go through `basis`, in blocks."""
        if id(basis) not in self._known:
            self._known[id(basis)] = basis, _factor(self._covariance(basis))
        return self._known[id(basis)][1]

    def _covariance(self, basis: Array | None) -> Array:
        """The fewer the samples, the less their correlations are trusted."""
        count, columns = self.samples.shape
        squares = np.einsum("ij,ij->j", self.samples, self.samples)
        floor = _DAMPING * (np.median(squares) or squares.mean() or 1)
        damping = floor + _DOUBT * columns / count * squares
        x = self.samples if basis is None else in_blocks(self.samples, basis)
        covariance = x.T @ x
        # float32 has rounded the sums, by more than the damping where an input has spikes.
        covariance[np.diag_indices(columns)] *= 1 + 2.0**-14
        if basis is None:
            covariance[np.diag_indices(columns)] += damping
            return covariance
        wide = basis.astype(np.float32)
        for start in range(0, columns, len(basis)):
            block = slice(start, start + len(basis))
            covariance[block, block] += wide * damping[block] @ wide.T
        return covariance


def _factor(covariance: Array) -> Hessian:
    """The largest inputs go first, while there are most columns left to make up for them."""
    rising = np.argsort(covariance.diagonal(), kind="stable")
    spare = covariance.take(rising, 0)  # the two take turns, as each may be hundreds of MB
    lower = _cholesky(spare.take(rising, 1, covariance, "clip"))
    np.divide(lower[::-1, ::-1], lower.diagonal()[::-1], out=spare)
    return Hessian(rising[::-1], spare.T, np.square(lower.diagonal()[::-1]))


def _cholesky(matrix: Array) -> Array:
    """In place, and mostly in float32. NumPy's own widens it all, and takes four times as long."""
    for start in range(0, len(matrix), _PANEL):
        own = slice(start, start + _PANEL)
        panel = (matrix[start:, own] - matrix[start:, :start] @ matrix[own, :start].T).astype(float)
        matrix[start:, own] = panel @ np.linalg.inv(np.linalg.cholesky(panel[:_PANEL])).T
        matrix[:start, own] = 0
    return matrix


def _substitute(triangle: Array, x: Array, *, is_lower: bool) -> None:
    """Replace x by the solution of `triangle` @ solution = x. NumPy has no triangular solver."""
    starts = range(0, len(x), _PANEL)
    for start in starts if is_lower else reversed(starts):
        own = slice(start, start + _PANEL)
        known = slice(start) if is_lower else slice(own.stop, None)
        x[own] = np.linalg.inv(triangle[own, own]) @ (x[own] - triangle[own, known] @ x[known])


def round_to(levels: Array, weight: Array, hessian: Hessian | None) -> Array:
    """For `weight` [rows, columns], uint8 indices into the rising `levels`."""
    if hessian is None:
        return _finder(levels)(weight)
    return round_with_feedback(levels, weight, hessian)[0]


def round_with_feedback(levels: Array, weight: Array, hessian: Hessian) -> tuple[Array, Array]:
    """The same indices, and the squared error that they leave in each row's products [rows]."""
    nearest, levels = _finder(levels), levels.astype(np.float32)
    order, shares, pivots = hessian
    errors = np.ascontiguousarray(weight.T[order])  # a column's values, until it is rounded
    wanted, indices = errors.copy(), np.empty(errors.shape, np.uint8)
    for run, later in _by_halves(0, len(order)):
        if later is not None:
            wanted[later] += shares[later, run] @ errors[run]
            continue
        near = np.ascontiguousarray(shares[run, run])
        for done, k in enumerate(range(run.start, run.stop)):
            wanted[k] += near[done, :done] @ errors[run.start : k]
            indices[k] = nearest(wanted[k])
            rounded = levels.take(indices[k])
            errors[k] -= rounded
            wanted[k] -= rounded  # what no later column can make up for
    losses = pivots @ np.square(wanted, out=wanted)
    return np.ascontiguousarray(indices[np.argsort(order)].T), losses


def _by_halves(start: int, stop: int) -> Iterator[tuple[slice, slice | None]]:
    """Columns to round, or rounded ones with the later ones that take on their errors.

    Halving puts nearly all of the work into large products.
    """
    if stop - start <= _COLUMNS_BY_HAND:
        yield slice(start, stop), None
        return
    middle = (start + stop) // 2
    yield from _by_halves(start, middle)
    yield slice(start, middle), slice(middle, stop)
    yield from _by_halves(middle, stop)


def _finder(levels: Array) -> Callable[[Array], Array]:
    """The nearest level, from a fine table: a search for each value would take far longer."""
    low, step = float(levels[0]), float(levels[-1] - levels[0]) / _CELLS or 1.0
    middles = low + (np.arange(_CELLS) + 0.5) * step
    table = np.searchsorted((levels[1:] + levels[:-1]) / 2, middles).astype(np.uint8)
    return lambda values: table.take(((values - low) / step).astype(np.intp), mode="clip")
