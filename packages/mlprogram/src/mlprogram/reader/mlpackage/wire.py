"""Protobuf's wire format, for messages that are too large to parse or have no classes here.

protobuf's own parser copies each level of unknown fields, and took seven times the memory for this.
"""

from collections.abc import Iterator, Sequence

# Model.mlProgram, its map of functions, a function's map of bodies, and a body's operations.
_WAY_TO_OPS = (502, 2, 2, 3, 2, 3)
_SIZED = 2
_FIXED_SIZES = {1: 8, 5: 4}


def only_weights(model: bytes) -> bytes:
    """A model less every op that names no weight file.

    A parsed program takes ten times its file's size in memory, and most of its ops have no weights.
    Raises ValueError if the model is cut off or malformed.
    """
    return _prune(model, _WAY_TO_OPS)


def _prune(message: bytes, way: Sequence[int]) -> bytes:
    parts = []
    for number, start, body, end in _spans(message):
        if number != way[0]:
            parts.append(message[start:end])
        elif len(way) > 1:
            inner = _prune(message[body:end], way[1:])
            parts += [_encode(number << 3 | _SIZED), _encode(len(inner)), inner]
        elif message.find(b"@model_path", body, end) >= 0:
            parts.append(message[start:end])
    return b"".join(parts)


def wire_fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Each field's number and bytes. Raises ValueError if the message is cut off or malformed."""
    return ((number, message[body:end]) for number, _, body, end in _spans(message))


def _spans(message: bytes) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, and where its tag starts, its value starts, and it ends."""
    end = 0
    while (start := end) < len(message):
        tag, body = _decode(message, start)
        number, kind = divmod(tag, 8)
        if kind == 0:
            _, end = _decode(message, body)
        elif kind == _SIZED:
            size, body = _decode(message, body)
            end = body + size
        elif kind in _FIXED_SIZES:
            end = body + _FIXED_SIZES[kind]
        else:
            raise ValueError(f"unknown wire type {kind}")
        if end > len(message):
            raise ValueError("cut off")
        yield number, start, body, end


def _decode(message: bytes, start: int) -> tuple[int, int]:
    """A varint, and where it ends."""
    value = 0
    for index, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError("cut off")


def _encode(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encode(value >> 7)
