"""The `constexpr_*` ops, which turn stored weights into dense ones at load, and quantisation."""

import math

import numpy as np

from mlprogram.dtypes import along, look_up, unpack_bits
from mlprogram.ops.registry import Arrays, Ints, op
from mlprogram.types import Array


@op
def constexpr_affine_dequantize(
    quantized_data: Array, zero_point: Array, scale: Array, axis: int
) -> Array:
    return dequantize(quantized_data, scale, zero_point, axis)


@op
def constexpr_blockwise_shift_scale(
    data: Array, scale: Array, offset: Array | None = None
) -> Array:
    values = data.astype(np.float32)
    if offset is not None:
        values -= _per_element(offset, data)
    values *= _per_element(scale, data)
    return values


@op
def constexpr_cast(source_val: Array, output_dtype: str) -> Array:
    return source_val


@op
def constexpr_lut_to_dense(
    indices: Array, lut: Array, shape: Ints | None = None, vector_axis: int | None = None
) -> Array:
    """lut: [*groups, entries, vector], with one palette for each block of `indices`.

    Before iOS 18 there is one palette, [entries], and `indices` is a bit stream of `shape`.
    """
    if shape is not None:
        bits = lut.size.bit_length() - 1
        return lut[unpack_bits(indices, bits, math.prod(shape))].reshape(shape)
    *groups, entries, vector = lut.shape
    palettes = np.arange(math.prod(groups)).reshape(groups)
    if palettes.size == vector == 1:
        return look_up(lut.reshape(entries), indices)
    values = lut.reshape(-1, entries, vector)[_per_element(palettes, indices), indices]
    axis = (vector_axis or 0) % indices.ndim
    dense_shape = [size * vector if i == axis else size for i, size in enumerate(indices.shape)]
    return np.moveaxis(values, -1, axis + 1).reshape(dense_shape)


@op
def constexpr_lut_to_sparse(
    indices_mask: Array, indices_nonzero_data: Array, lut: Array, vector_axis: int | None = None
) -> Arrays:
    indices = constexpr_sparse_to_dense(indices_nonzero_data, indices_mask)
    values = constexpr_lut_to_dense(indices, lut, vector_axis=vector_axis)
    mask = np.repeat(indices_mask, lut.shape[-1], vector_axis or 0)
    return mask, values[mask != 0]


@op
def constexpr_sparse_blockwise_shift_scale(
    data_mask: Array, nonzero_data: Array, scale: Array, offset: Array | None = None
) -> Arrays:
    data = constexpr_sparse_to_dense(nonzero_data, data_mask)
    return data_mask, constexpr_blockwise_shift_scale(data, scale, offset)[data_mask != 0]


@op
def constexpr_sparse_to_dense(nonzero_data: Array, mask: Array, shape: Ints | None = None) -> Array:
    """Before iOS 18, `mask` is a bit stream of `shape`."""
    if shape is not None:
        mask = unpack_bits(mask, 1, math.prod(shape)).reshape(shape)
    dense = np.zeros(mask.shape, nonzero_data.dtype)
    dense[mask != 0] = nonzero_data
    return dense


@op
def dequantize(input: Array, scale: Array, zero_point: Array | None = None, axis: int = 0) -> Array:
    values = input.astype(np.float32)
    if zero_point is not None:
        values -= along(axis, zero_point, input)
    values *= along(axis, scale, input)
    return values


@op
def quantize(
    input: Array, scale: Array, output_dtype: str, zero_point: Array | None = None, axis: int = 0
) -> Array:
    values = np.rint(input / along(axis, scale, input))
    if zero_point is not None:
        values += along(axis, zero_point, input)
    limits = np.iinfo(output_dtype)
    return np.clip(values, limits.min, limits.max)


def _per_element(per_block: Array, data: Array) -> Array:
    """Repeat one value for each block, so that it broadcasts against `data`."""
    for axis, blocks in enumerate(per_block.shape):
        if 1 < blocks < data.shape[axis]:
            per_block = np.repeat(per_block, data.shape[axis] // blocks, axis)
    return per_block
