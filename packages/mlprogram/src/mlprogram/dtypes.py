"""Array types, and the one place that knows how each MIL dtype is held in NumPy."""

from functools import cache
from typing import Any

import numpy as np

from mlprogram.types import Array

SUB_BYTE_BITS = {"uint1": 1, "uint2": 2, "uint3": 3, "uint4": 4, "int4": 4, "uint6": 6}
_BLOCK = 2**15


def storage_dtype(dtype: str) -> np.dtype[Any]:
    """The NumPy dtype that holds a MIL dtype's values exactly."""
    if dtype in SUB_BYTE_BITS:
        return np.dtype(np.int8 if dtype.startswith("int") else np.uint8)
    return np.dtype("str" if dtype == "string" else dtype)


@cache
def compute_dtype(dtype: str) -> np.dtype[Any]:
    """The NumPy dtype that portable engines compute in: fp16 is widened."""
    return storage_dtype("float32" if dtype == "float16" else dtype)


def round_to_fp16(values: Array) -> Array:
    """The nearest fp16 values, as fp32. What is too large becomes infinite, as on a device."""
    with np.errstate(over="ignore"):
        return values.astype(np.float16).astype(np.float32)


def widen(halves: Array) -> Array:
    """fp16 as fp32. NumPy converts halves one at a time, so for many a table is quicker."""
    if halves.size < 4 * 2**16:
        return halves.astype(np.float32)
    table = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    return look_up(table, halves.view(np.uint16))


def look_up(table: Array, codes: Array) -> Array:
    """`table[codes]`, in blocks: NumPy first widens the codes, and a block's stay in cache."""
    flat, values = codes.reshape(-1), np.empty(codes.size, table.dtype)
    if flat.max(initial=0) >= len(table):
        raise IndexError(f"code {flat.max()} is past a table of {len(table)}")
    for start in range(0, flat.size, _BLOCK):
        table.take(flat[start : start + _BLOCK], out=values[start : start + _BLOCK], mode="wrap")
    return values.reshape(codes.shape)


def pack_bits(values: Array, bits: int) -> Array:
    """The low `bits` of each of the one-byte `values`, as the stream that `unpack_bits` reads."""
    stream = np.unpackbits(values.view(np.uint8).reshape(-1, 1), 1, bits, "little")
    return np.packbits(stream, bitorder="little")


def unpack_bits(packed: Array, bits: int, count: int, *, signed: bool = False) -> Array:
    """Read `count` integers of `bits` each from a byte stream, least significant bit first."""
    if 8 * len(packed) < count * bits:
        raise ValueError(f"{len(packed)} bytes do not hold {count} values of {bits} bits")
    if bits == 8:
        return packed[:count]
    # Eight values fill `bits` bytes, and NumPy is quick at taking the same one from each eight.
    size = -(-count // 8) * bits
    eights = np.pad(packed[:size], (0, max(size - len(packed), 0))).reshape(-1, bits)
    columns, values = eights.T.copy(), np.empty((len(eights), 8), np.uint8)
    for place in range(8):
        byte, shift = divmod(place * bits, 8)
        value = columns[byte] >> shift
        if shift + bits > 8:
            value |= columns[byte + 1] << (8 - shift)
        values[:, place] = value & (2**bits - 1)
    values = values.reshape(-1)[:count]
    if signed:
        return (values << (8 - bits)).view(np.int8) >> (8 - bits)
    return values


def along(axis: int, values: Array, x: Array) -> Array:
    """One value, or one for each place on an axis of `x`, shaped to broadcast against `x`."""
    if values.size == 1:
        return values.reshape(())
    return values.reshape([-1 if each == axis % x.ndim else 1 for each in range(x.ndim)])
