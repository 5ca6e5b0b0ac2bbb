"""One matrix, to a stored form of a given width."""

from typing import NamedTuple

import numpy as np

from coreml_model_kit.converter.compression.forms import (
    Factored,
    Matrix,
    Palettized,
    Quantized,
    to_fp16,
)
from coreml_model_kit.converter.compression.gptq import (
    Hessian,
    Inputs,
    round_to,
    round_with_feedback,
)
from coreml_model_kit.converter.compression.palette import fit_palette
from coreml_model_kit.converter.compression.rotation import hadamard, in_blocks, inverse_for_weights
from mlprogram.types import Array

_CLIPS = (1.0, 0.9, 0.8, 0.7, 0.6)  # of a row's peak, tried for the end of its grid
_STRETCHES = (0.94, 1.0, 1.06, 1.12)  # of a row's scale, tried under GPTQ
_WEAKEST_ROW = 1 / 16  # of the median row; a weaker one is rounded as if it were this strong


def compress(
    weight: Array,
    bits: int,
    inputs: Inputs | None = None,
    *,
    block: int = 1,
    group: int | None = None,
    shortfall: Array | None = None,
    name: str = "a weight",
) -> Matrix:
    """weight: [rows, columns], or with more axes of length 1, as a 1x1 convolution has.

    At 8 bits it becomes integers, and below that a palette, each with a scale for every row. With
    `group`, that many rows share a palette and there are no scales, which saves the graph an op.
    `inputs` turn on GPTQ. With `block`, a power of two that divides the columns, the
    graph rotates the inputs in blocks of that size, which costs it a small product.

    `shortfall` [rows, columns] is (wanted outputs - outputs)ᵀ @ inputs. The weight first moves to
    make up for that, by least squares.
    """
    rows = weight.reshape(len(weight), -1).astype(np.float32, copy=False)
    basis = hadamard(block) if block > 1 else None
    rows = rows if basis is None else in_blocks(rows, inverse_for_weights(basis))
    hessian = inputs.hessian(basis) if inputs else None
    if hessian and shortfall is not None:
        rows = rows + hessian.solve(shortfall if basis is None else in_blocks(shortfall, basis))
    to_fp16(np.abs(rows).max(keepdims=True), name)  # raises if a weight is beyond fp16
    core: Palettized | Quantized
    if bits == 8 and group is None:
        core, scales = to_integers(rows, bits, hessian), None
    else:
        core, scales = Levels.fit(rows, bits, group or 1).round(rows, hessian, group or 1)
        if group:
            core, scales = Palettized(core.indices, np.outer(scales, core.palette)), None
    stored = core if basis is None and scales is None else Factored(core, basis, scales)
    return stored.reshape(*weight.shape)


def to_integers(rows: Array, bits: int, hessian: Hessian | None) -> Quantized:
    """A narrow grid does better if it leaves out a row's few largest values."""
    top = 2 ** (bits - 1) - 1
    steps = np.abs(rows).max(1, keepdims=True) / top
    if bits < 8:
        errors = []
        for clip in _CLIPS:
            scaled = rows / np.where(steps == 0, 1, steps * clip)
            errors.append(np.square(scaled - np.rint(scaled).clip(-top - 1, top)).sum(1) * clip**2)
        steps *= np.take(_CLIPS, np.argmin(errors, 0))[:, None]
    scales = steps.astype(np.float16)
    indices = round_to(np.arange(-top - 1, top + 1), rows / np.where(scales, scales, 1), hessian)
    return Quantized((indices - np.uint8(top + 1)).view(np.int8), scales[:, 0], bits)


class Levels(NamedTuple):
    """All rows are brought to the size `unit`, and share the `palette` that suits them then."""

    palette: Array
    unit: float

    @classmethod
    def fit(cls, rows: Array, bits: int, group: int = 1) -> "Levels":
        sizes = _sizes(rows, group)
        # Half of the median: the product before its scales then stays below the one after them.
        unit = float(np.median(sizes) or sizes.max() or 1) / 2
        even, _ = _evened(rows, group, unit)
        return cls((fit_palette(even, bits) * unit).astype(np.float16), unit)

    def round(
        self, rows: Array, hessian: Hessian | None, group: int = 1
    ) -> tuple[Palettized, Array]:
        """With a scale for each `group` rows."""
        even, scales = _evened(rows, group, self.unit)
        levels = self.palette.astype(np.float64) / self.unit
        if hessian is None or group > 1:
            return Palettized(round_to(levels, even, hessian), self.palette), scales
        # The errors that a row is fed make it wider, by an amount that only rounding it shows.
        best, chosen = np.zeros(rows.shape, np.uint8), scales.copy()
        least = np.full(len(rows), np.inf)
        for stretch in _STRETCHES:
            tried = (scales * np.float32(stretch)).astype(np.float16)
            factors = tried.astype(np.float32) / scales
            indices, losses = round_with_feedback(levels, even / factors[:, None], hessian)
            losses *= np.square(factors)
            wins = losses < least
            best[wins], least[wins], chosen[wins] = indices[wins], losses[wins], tried[wins]
        return Palettized(best, self.palette), chosen


def _sizes(rows: Array, group: int) -> Array:
    groups = rows.reshape(len(rows) // group, -1)
    return np.sqrt(np.einsum("ij,ij->i", groups, groups) / groups.shape[1])


def _evened(rows: Array, group: int, unit: float) -> tuple[Array, Array]:
    """The rows at a root mean square of 1, and the fp16 scales that were taken out with `unit`."""
    scales = (_sizes(rows, group) / unit).clip(2 * _WEAKEST_ROW, 2.0**14).astype(np.float16)
    even = rows.reshape(len(scales), -1) / (scales.astype(np.float32) * unit)[:, None]
    return even.reshape(rows.shape), scales


def quantize(weight: Array, bits: int = 8) -> Quantized:
    """Symmetric, one scale for each row: scales for blocks would leave the Neural Engine."""
    top = 2 ** (bits - 1) - 1
    rows = weight.reshape(len(weight), -1).astype(np.float32, copy=False)
    scales = (np.abs(rows).max(axis=1) / top).astype(np.float16)
    values = np.rint(rows / np.where(scales == 0, 1, scales)[:, None]).clip(-top, top)
    return Quantized(values.astype(np.int8).reshape(weight.shape), scales, bits)


def join_rows(parts: list[Quantized]) -> Quantized:
    values, scales = [part.values for part in parts], [part.scales for part in parts]
    return Quantized(np.concatenate(values), np.concatenate(scales), parts[0].bits)
