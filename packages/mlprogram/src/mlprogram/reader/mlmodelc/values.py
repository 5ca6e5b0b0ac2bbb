"""Parses types and values. A scalar's type is `int32` or, in the old style, `tensor<int32, []>`."""

import re
from dataclasses import dataclass
from typing import Any

from mlprogram.reader.mlmodelc.scanner import Scanner
from mlprogram.reader.mlmodelc.tensors import dtype_numbers, pack
from mlprogram.reader.mlpackage import proto

MAX_RANK = 32

_PLAIN_TYPE = re.compile(r"tensor<\w++, \[[\d?, ]*+\]>|\w++(?=[( ][^<])")
_SIZE = re.compile(r"\?|[0-9]{1,18}(?![0-9])")
_WORD = re.compile(r"[-+.A-Za-z0-9]++")
_STRING = re.compile(r'"(?:[^"\\\n]++|\\["\\])*+"')
_ESCAPE = re.compile(r"\\(.)")


@dataclass(frozen=True, slots=True)
class ParsedType:
    """`message` is the `ValueType`. A tensor has a `dtype` and a `shape`; others have `parts`."""

    message: Any
    kind: str
    dtype: str = ""
    shape: tuple[int | None, ...] = ()
    parts: tuple["ParsedType", ...] = ()


class ValueParser(Scanner):
    def __init__(self, text: str, where: object, at: int = 0) -> None:
        super().__init__(text, where, at)
        self._known: dict[str, ParsedType] = {}

    def type(self) -> ParsedType:
        """A program has few distinct types, so each spelling is parsed once."""
        plain = _PLAIN_TYPE.match(self.text, self.at)
        if plain and (known := self._known.get(plain[0])):
            self.move_to(plain.end())
            return known
        parsed = self._new_type()
        if plain and parsed.kind == "tensor" and plain[0] != "tensor":
            self._known[plain[0]] = parsed
        return parsed

    def _new_type(self) -> ParsedType:
        start, message = self.at, proto.module("MIL").ValueType()
        kind = self.name()
        if kind == "tensor" or kind in dtype_numbers():
            self.at = start
            return self._tensor_type(message)
        if kind not in ("state", "list", "dict", "tuple"):
            raise self.unexpected("a type", start)
        self.expect("<")
        self.descend()
        parts = [self.type()]
        if kind == "state":
            message.stateType.wrappedType.CopyFrom(parts[0].message)
        elif kind == "list":
            self.expect(",")
            message.listType.type.CopyFrom(parts[0].message)
            self._size(message.listType.length)
        elif kind == "dict":
            self.expect(",")
            parts.append(self.type())
            message.dictionaryType.keyType.CopyFrom(parts[0].message)
            message.dictionaryType.valueType.CopyFrom(parts[1].message)
        else:
            while self.take(","):
                parts.append(self.type())
            message.tupleType.types.extend(part.message for part in parts)
        self.ascend()
        self.expect(">")
        return ParsedType(message, kind, parts=tuple(parts))

    def _tensor_type(self, message: Any) -> ParsedType:
        if has_axes := self.take("tensor"):
            self.expect("<")
        start, dtype = self.at, self.name()
        if dtype not in dtype_numbers():
            raise self.unexpected("a dtype", start)
        tensor, shape = message.tensorType, []
        if has_axes:
            self.expect(",", "[")
            for _ in self.items("]"):
                shape.append(self._size(tensor.dimensions.add()))
                if len(shape) > MAX_RANK:
                    raise self.error(f"a tensor has more than {MAX_RANK} axes", start)
            self.expect(">")
        tensor.dataType, tensor.rank = dtype_numbers()[dtype], len(shape)
        return ParsedType(message, "tensor", dtype, tuple(shape))

    def _size(self, dimension: Any) -> int | None:
        if (word := self.match(_SIZE, "a length or `?`")) == "?":
            dimension.unknown.SetInParent()
            return None
        dimension.constant.size = size = int(word)
        return size

    def value(self, message: Any) -> None:
        """Fill a `Value`."""
        type = self.type()
        message.type.CopyFrom(type.message)
        self.expect("(")
        if self.take("BLOBFILE"):
            self.expect("(", "path", "=")
            message.blobFileValue.fileName = self._scalar("string")
            self.expect(",", "offset", "=")
            message.blobFileValue.offset = int.from_bytes(self._scalar("uint64"), "little")
            self.expect(")")
        else:
            self._literal(type, message.immediateValue)
        self.expect(")")

    def _scalar(self, dtype: str) -> Any:
        start, type = self.at, self.type()
        if (type.dtype, type.shape) != (dtype, ()):
            raise self.unexpected(f"a value of type {dtype}", start)
        self.expect("(")
        scalar = self._string() if dtype == "string" else self._numbers(type)
        self.expect(")")
        return scalar

    def _literal(self, type: ParsedType, literal: Any) -> None:
        if type.dtype == "string":
            strings: list[str] = []
            self._elements(type.shape, True, strings)
            literal.tensor.strings.values.extend(strings)
        elif type.kind == "tensor":
            literal.tensor.bytes.values = self._numbers(type)
        elif type.kind == "list":
            self.expect("[")
            for _ in self.items("]"):
                self._item(type.parts[0], literal.list.values.add())
        elif type.kind == "tuple":
            for index, part in enumerate(type.parts):
                self.expect("," if index else "(")
                self._item(part, literal.tuple.values.add())
            self.expect(")")
        elif type.kind == "dict":
            self.expect("{")
            for _ in self.items("}"):
                pair = literal.dictionary.values.add()
                self.expect("{")
                self._item(type.parts[0], pair.key)
                self.expect(",")
                self._item(type.parts[1], pair.value)
                self.expect("}")
        else:
            raise self.error("a state cannot have a value")

    def _item(self, type: ParsedType, message: Any) -> None:
        if type.kind == "tensor":  # a copy of a longer type in each item would be quadratic
            message.type.CopyFrom(type.message)
        self._literal(type, message.immediateValue)

    def _numbers(self, type: ParsedType) -> bytes:
        start = self.at
        self._elements(type.shape, False, words := list[str]())
        try:
            return pack(words, type.dtype)
        except ValueError:
            places = _WORD.finditer(self.text, start, self.at)
            at = next((each.start() for each in places if not _fits(each[0], type.dtype)), start)
            raise self.unexpected(f"a value that {type.dtype} holds", at) from None

    def _elements(self, shape: tuple[int | None, ...], is_text: bool, into: list[str]) -> None:
        if not shape:
            into.append(self._string() if is_text else self.match(_WORD, "a number"))
            return
        start, count, inner = self.at, 0, shape[1:]
        if None in inner:
            raise self.error("only a literal's first axis may have an unknown length")
        self.expect("[")
        for _ in self.items("]"):
            self._elements(inner, is_text, into)
            count += 1
        if shape[0] not in (None, count):
            raise self.error(f"expected {shape[0]} items in this list, found {count}", start)

    def _string(self) -> str:
        text = self.match(_STRING, "a string that ends on its line")[1:-1]
        return _ESCAPE.sub(r"\1", text) if "\\" in text else text


def _fits(word: str, dtype: str) -> bool:
    try:
        pack([word], dtype)
    except ValueError:
        return False
    return True
