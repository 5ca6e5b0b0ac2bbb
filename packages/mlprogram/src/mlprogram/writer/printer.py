"""Prints a program's messages as Apple's compiler does, to the byte."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from mlprogram.reader.mlmodelc import layout
from mlprogram.reader.mlmodelc.tensors import dtype_name, unpack

_OPSETS = {opset: name for name, opset in layout.OPSETS.items()}


class Printer:
    """In `version` "1.0" a scalar's type is `tensor<int32, []>`, and later it is `int32`."""

    def __init__(self, version: str) -> None:
        self._version = version
        self._types: dict[bytes, str] = {}
        self._string, self._offset = self._tensor("string", []), self._tensor("uint64", [])

    def program(self, attributes: Any, functions: Iterable[str]) -> str:
        """`functions` are already printed, so that only one need be held as a message."""
        head = filter(None, (f"program({self._version})", self._attributes(attributes)))
        return "\n".join((*head, "{", *(f"    {each}" for each in functions), "}"))

    def function(self, name: str, message: Any) -> str:
        inputs = self._variables(sorted(message.inputs, key=lambda each: each.name))
        head = f"func {name}<{_OPSETS[message.opset]}>({inputs})"
        body = self._body(message.block_specializations[message.opset], " " * 8)
        return " ".join(filter(None, (head, self._attributes(message.attributes), body))) + ";"

    def _body(self, block: Any, indent: str) -> str:
        statements = (self._statement(op, f"{indent}    ") for op in block.operations)
        return "\n".join(("{", *statements, f"{indent}}} -> ({', '.join(block.outputs)})"))

    def _statement(self, op: Any, indent: str) -> str:
        results = f"{self._variables(op.outputs)} = " if op.outputs else ""
        inputs = op.inputs
        arguments = ", ".join(f"{key} = {self._operands(inputs[key])}" for key in sorted(inputs))
        text = f"{indent}{results}{op.type}({arguments}){self._attributes(op.attributes)}"
        for block in op.blocks:
            parameters = f"({self._variables(block.inputs)}) " if block.inputs else ""
            text += f"\n{indent}    {parameters}{self._body(block, f'{indent}    ')}"
        return f"{text};"

    def _operands(self, argument: Any) -> str:
        operands = [each.name or self._value(each.value) for each in argument.arguments]
        return operands[0] if len(operands) == 1 else f"({', '.join(operands)})"

    def _variables(self, variables: Iterable[Any]) -> str:
        return ", ".join(f"{self._type(each.type)} {each.name}" for each in variables)

    def _attributes(self, attributes: Any) -> str:
        entries = ", ".join(
            f"{key} = {self._value(attributes[key], decimal=key == layout.DEFAULT_VALUES)}"
            for key in sorted(attributes)
        )
        return entries and f"[{entries}]"

    def _type(self, type: Any) -> str:
        if (key := type.SerializeToString()) not in self._types:
            self._types[key] = self._new_type(type)
        return self._types[key]

    def _new_type(self, type: Any) -> str:
        match type.WhichOneof("type"):
            case "stateType":
                return f"state<{self._type(type.stateType.wrappedType)}>"
            case "listType":
                return f"list<{self._type(type.listType.type)}, {_size(type.listType.length)}>"
            case "tupleType":
                return f"tuple<{', '.join(map(self._type, type.tupleType.types))}>"
            case "dictionaryType":
                key, held = type.dictionaryType.keyType, type.dictionaryType.valueType
                return f"dict<{self._type(key)}, {self._type(held)}>"
        sizes = [_size(axis) for axis in type.tensorType.dimensions]
        return self._tensor(dtype_name(type.tensorType.dataType), sizes)

    def _tensor(self, dtype: str, sizes: list[str]) -> str:
        is_bare = not sizes and self._version != "1.0"
        return dtype if is_bare else f"tensor<{dtype}, [{', '.join(sizes)}]>"

    def _value(self, value: Any, *, decimal: bool = False) -> str:
        if value.HasField("blobFileValue"):
            blob = value.blobFileValue
            path, offset = f"{self._string}({_quote(blob.fileName)})", blob.offset
            literal = f"BLOBFILE(path = {path}, offset = {self._offset}({offset}))"
        else:
            literal = self._literal(value.type, value.immediateValue, decimal)
        return f"{self._type(value.type)}({literal})"

    def _literal(self, type: Any, literal: Any, decimal: bool) -> str:
        def item(type: Any, value: Any) -> str:
            return self._literal(type, value.immediateValue, decimal)

        match type.WhichOneof("type"):
            case "listType":
                return f"[{', '.join(item(type.listType.type, v) for v in literal.list.values)}]"
            case "tupleType":
                return f"({', '.join(map(item, type.tupleType.types, literal.tuple.values))})"
            case "dictionaryType":
                key, held = type.dictionaryType.keyType, type.dictionaryType.valueType
                pairs = (
                    f"{{{item(key, pair.key)}, {item(held, pair.value)}}}"
                    for pair in literal.dictionary.values
                )
                return f"{{{', '.join(pairs)}}}"
        dtype, axes = dtype_name(type.tensorType.dataType), type.tensorType.dimensions
        shape = [axis.constant.size for axis in axes]
        is_open = bool(axes) and not axes[0].HasField("constant")
        values = unpack(literal.tensor, dtype, None if is_open else math.prod(shape))
        if is_open:
            shape[0] = len(values) // (math.prod(shape[1:]) or 1)
        return _nest(_words(values, dtype, decimal), shape)


def _words(values: Sequence[Any], dtype: str, decimal: bool) -> Iterator[str]:
    if dtype == "string":
        return map(_quote, values)
    if dtype == "bool":
        return ("true" if value else "false" for value in values)
    if dtype.startswith("fp"):
        return (f"{value:g}" if decimal else _hexadecimal(value) for value in values)
    return map(str, values)


def _nest(words: Iterator[str], shape: Sequence[int]) -> str:
    if not shape:
        return next(words)
    return f"[{', '.join([_nest(words, shape[1:]) for _ in range(shape[0])])}]"


def _hexadecimal(value: float) -> str:
    """As C's `%a` prints it."""
    digits, mark, exponent = float(value).hex().partition("p")
    return f"{digits.rstrip('0').rstrip('.')}p{exponent}" if mark else digits


def _quote(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _size(axis: Any) -> str:
    return str(axis.constant.size) if axis.HasField("constant") else "?"
