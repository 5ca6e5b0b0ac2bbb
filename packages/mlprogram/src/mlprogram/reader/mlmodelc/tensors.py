"""Between the words of a tensor literal and a `TensorValue` message."""

import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from mlprogram.dtypes import SUB_BYTE_BITS, pack_bits, unpack_bits
from mlprogram.reader.mlpackage import proto

_STRUCT_CODES = {
    "bool": "?", "fp16": "e", "fp32": "f", "fp64": "d", "int8": "b", "int16": "h", "int32": "i",
    "int64": "q", "uint8": "B", "uint16": "H", "uint32": "I", "uint64": "Q",
}  # fmt: skip
_BOOLEANS = {"true": True, "false": False}


@cache
def dtype_numbers() -> dict[str, int]:
    """Each dtype as the text spells it, with its number in the protobuf."""
    return {
        name.lower().replace("bfloat", "bf").replace("float", "fp"): number
        for name, number in proto.module("MIL").DataType.items()
        if number
    }


@cache
def dtype_name(number: int) -> str:
    return next((name for name, each in dtype_numbers().items() if each == number), "unknown")


def pack(words: Sequence[str], dtype: str) -> bytes:
    """The little-endian bytes of some numbers. Raises ValueError if one does not fit the dtype."""
    try:
        if dtype in SUB_BYTE_BITS:
            return _pack_bits([int(word) for word in words], dtype)
        if dtype == "bool":
            values: list[Any] = [_BOOLEANS[word] for word in words]
        elif dtype.startswith("fp"):
            values = [float.fromhex(word) if "x" in word else float(word) for word in words]
        else:
            values = [int(word) for word in words]
        return struct.pack(f"<{len(values)}{_STRUCT_CODES[dtype]}", *values)
    except (KeyError, OverflowError, struct.error) as error:
        raise ValueError(dtype) from error


def _pack_bits(values: list[int], dtype: str) -> bytes:
    bits = SUB_BYTE_BITS[dtype]
    low = -(2 ** (bits - 1)) if dtype.startswith("int") else 0
    if values and not low <= min(values) <= max(values) < low + 2**bits:
        raise ValueError(dtype)
    return pack_bits(np.array(values, np.int8), bits).tobytes()


def unpack(tensor: Any, dtype: str, count: int | None) -> Sequence[Any]:
    """A message's values, flat. `count` matters only to dtypes that leave a byte partly filled."""
    field = tensor.WhichOneof("value")
    values: Any = getattr(tensor, field).values if field else ()
    if field != "bytes":
        return values
    if bits := SUB_BYTE_BITS.get(dtype):
        count = len(values) * 8 // bits if count is None else count
        stream = np.frombuffer(values, np.uint8)
        return unpack_bits(stream, bits, count, signed=dtype == "int4").tolist()
    code = _STRUCT_CODES[dtype]
    return struct.unpack(f"<{len(values) // struct.calcsize(code)}{code}", values)
