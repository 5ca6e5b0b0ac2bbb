"""The `constexpr_*` ops, which turn stored weights into dense ones at load."""

import numpy as np

from mlprogram.arrays import Array
from mlprogram.ops.registry import op


@op
def constexpr_lut_to_dense(indices: Array, lut: Array) -> Array:
    """lut: [*groups, entries, 1], with one palette for each block of `indices`."""
    *groups, entries, _ = lut.shape
    palettes = np.arange(np.prod(groups)).reshape(groups)
    if palettes.size == 1:
        return lut.reshape(entries)[indices]
    return lut.reshape(-1, entries)[_per_element(palettes, indices), indices]


@op
def constexpr_blockwise_shift_scale(
    data: Array, scale: Array, offset: Array | None = None
) -> Array:
    values = data.astype(np.float32)
    if offset is not None:
        values -= _per_element(offset, data)
    values *= _per_element(scale, data)
    return values


def _per_element(per_block: Array, data: Array) -> Array:
    """Repeat one value for each block, so that it broadcasts against `data`."""
    for axis, blocks in enumerate(per_block.shape):
        if 1 < blocks < data.shape[axis]:
            per_block = np.repeat(per_block, data.shape[axis] // blocks, axis)
    return per_block
