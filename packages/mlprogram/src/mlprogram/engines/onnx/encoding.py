"""A graph as the bytes of an ONNX model.

The few messages needed are written by hand, with the field numbers of `onnx.proto`: importing the
`onnx` package would take longer than loading most programs.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from mlprogram.engines.onnx.graph import Value, ancestry
from mlprogram.types import Array

ELEMENT_TYPES = {"float32": 1, "int32": 6, "int64": 7, "bool": 9}
_IR_VERSION = 9
_OPSETS = {"": 20, "com.microsoft": 1}


@dataclass(frozen=True)
class Encoded:
    """A model, and what to feed it, by input name.

    Weights are inputs, so the runtime neither copies nor repacks them. Names are only numbers, so
    layers that differ in their weights alone have the same `model`.
    """

    model: bytes
    weights: dict[str, Array]
    variables: dict[str, str]
    outputs: list[str]


def encode(outputs: Sequence[Value]) -> Encoded:
    values = ancestry(outputs)
    names = {value: f"v{index}" for index, value in enumerate(values)}
    results: dict[Value, list[str]] = {}
    for part in (value for value in values if value.op == "Part"):
        several, number = part.operands[0], part.attributes["number"]
        results[several] = [f"{names[several]}_{index}" for index in range(number)]
        names[part] = results[several][part.attributes["index"]]

    weights, variables, graph = {}, {}, [_field(2, "segment")]
    for value in values:
        name = names[value]
        if value.variable is not None:
            variables[name] = value.variable
            graph.append(_field(11, _declaration(name, value)))
        elif value.array is None:
            if value.op != "Part":
                operands = [names[operand] for operand in value.operands]
                graph.append(_field(1, _node(value, operands, results.get(value, [name]))))
        elif value.array.size > 1 and value.dtype != "int64":  # those are shapes and axes
            weights[name] = value.array
            graph.append(_field(11, _declaration(name, value)))
        else:
            graph.append(_field(5, _tensor(name, value.array)))
    graph += [_field(12, _field(1, names[value])) for value in outputs]

    opsets = (_field(1, domain) + _field(2, version) for domain, version in _OPSETS.items())
    model = _field(1, _IR_VERSION) + _field(7, b"".join(graph)) + _fields(8, list(opsets))
    return Encoded(model, weights, variables, [names[value] for value in outputs])


def _node(value: Value, operands: list[str], results: list[str]) -> bytes:
    domain, _, op = value.op.rpartition(".")
    attributes = [_attribute(name, each) for name, each in value.attributes.items()]
    wiring = _fields(1, operands) + _fields(2, results)
    return wiring + _field(4, op) + _fields(5, attributes) + _field(7, domain)


def _attribute(name: str, value: Any) -> bytes:
    match value:
        case float():
            kind, content = 1, _field(2, value)
        case int():
            kind, content = 2, _field(3, value)
        case str():
            kind, content = 3, _field(4, value)
        case _:
            kind, content = 7, _fields(8, value)
    return _field(1, name) + content + _field(20, kind)


def _declaration(name: str, value: Value) -> bytes:
    axes = [b"" if size is None else _field(1, size) for size in value.sizes]
    tensor = _field(1, ELEMENT_TYPES[value.dtype.name]) + _field(2, _fields(1, axes))
    return _field(1, name) + _field(2, _field(1, tensor))


def _tensor(name: str, array: Array) -> bytes:
    header = _fields(1, array.shape) + _field(2, ELEMENT_TYPES[array.dtype.name])
    return header + _field(8, name) + _field(9, array.tobytes())


def _fields(number: int, items: Sequence[int | str | bytes]) -> bytes:
    return b"".join(_field(number, item) for item in items)


def _field(number: int, content: float | str | bytes) -> bytes:
    if isinstance(content, int):
        return _varint(number << 3) + _varint(content % 2**64)
    if isinstance(content, float):
        return _varint(number << 3 | 5) + struct.pack("<f", content)
    data = content.encode() if isinstance(content, str) else content
    return _varint(number << 3 | 2) + _varint(len(data)) + data


@lru_cache(4096)
def _varint(number: int) -> bytes:
    digits = bytearray()
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    digits.append(number)
    return bytes(digits)
