"""Parses `model.mil` into a package's messages.

A function starts a line, and a string ends on its line. Floats are hexadecimal. `X,*` is any
number of X with commas between them, and square brackets mark what is optional.

    file       = "program(" version ")" [attributes] "{" function+ "}"
    function   = "func" name "<" opset ">" "(" typed,* ")" [attributes] body ";"
    body       = "{" statement* "}" "->" "(" name,* ")"
    statement  = [typed,* "="] name "(" (name "=" operands),* ")" [attributes] block* ";"
    block      = ["(" typed,* ")"] body
    typed      = type name
    operands   = operand | "(" operand,* ")"
    operand    = name | value
    attributes = "[" (name "=" value),* "]"
    value      = type "(" (literal | "BLOBFILE(path =" value ", offset =" value ")") ")"
    type       = dtype | "tensor<" dtype ", [" size,* "]>" | "state<" type ">"
               | "list<" type "," size ">" | "dict<" type "," type ">" | "tuple<" type,* ">"
    size       = integer | "?"
    literal    = number | "true" | "false" | string | "[" literal,* "]" | "(" literal,* ")"
               | "{" ("{" literal "," literal "}"),* "}"
"""

import re
from pathlib import Path
from typing import Any

from mlprogram.errors import UnsupportedError
from mlprogram.reader.files import open_file
from mlprogram.reader.mlmodelc.layout import OPSETS
from mlprogram.reader.mlmodelc.scanner import NAME, Scanner
from mlprogram.reader.mlmodelc.values import ValueParser
from mlprogram.reader.mlpackage import proto

MAX_BYTES = 256 * 2**20

_VERSION = re.compile(r"[0-9]{1,4}\.[0-9]{1,4}")
_FUNCTION = re.compile(rf"\n[ \t]*+(func[ \t]++({NAME}))")
_BLOB = re.compile(r"\(BLOBFILE\(")
_CALL = re.compile(rf"{NAME}[ \t\r\n]*+\(")
_VALUE = re.compile(rf"{NAME}[ \t\r\n]*+[<(]")


class ProgramText:
    """A program whose functions are parsed on request, since a file can hold a dozen large ones.

    Each function starts a line, and no string spans lines, so they are found without parsing.
    """

    def __init__(self, text: str, where: object) -> None:
        self._text, self._where = text, where
        parser = _Parser(text, where)
        parser.expect("program", "(")
        self.version = parser.match(_VERSION, "a version such as 1.3")
        parser.expect(")")
        self.attributes = proto.module("MIL").Program().attributes
        parser.attributes(self.attributes)
        opening = parser.at
        parser.expect("{")

        starts: dict[str, int] = {}
        for found in _FUNCTION.finditer(text, opening):
            if starts.setdefault(found[2], found.start(1)) != found.start(1):
                raise parser.error(f"function {found[2]!r} is defined twice", found.start(1))
        if parser.at not in starts.values():
            raise parser.unexpected("a function at the start of a line")
        ends = [*list(starts.values())[1:], len(text)]
        self._spans = dict(zip(starts, zip(starts.values(), ends, strict=True), strict=True))
        self.functions = self._spans.keys()
        if not text[-64:].rstrip().endswith("\n}"):  # perhaps cut off: parsing says where
            self.function(next(reversed(self.functions)))

    @classmethod
    def read(cls, path: Path) -> "ProgramText":
        with open_file(path) as file:
            if (size := path.stat().st_size) > MAX_BYTES:
                raise UnsupportedError(
                    f"{path}: expected a program of at most {MAX_BYTES // 2**20} MiB, found "
                    f"{size:,} bytes. Weights belong in a weight file."
                )
            data = file.read()
        try:
            return cls(data.decode("utf-8-sig"), path)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode()
            raise Scanner(before, path).error("it is not UTF-8 text", len(before)) from None

    def function(self, name: str) -> Any:
        """A `Function` message."""
        start, end = self._spans[name]
        parser = _Parser(self._text, self._where, start)
        message = parser.function()
        is_last = end == len(self._text)
        if is_last:
            parser.expect("}")
        if parser.at != end:
            raise parser.unexpected(
                "the end of the file" if is_last else "a function on a new line"
            )
        return message

    def source(self, name: str) -> str:
        """A function's text, from `func` to its last semicolon."""
        start, end = self._spans[name]
        return self._text[start:end].rstrip().removesuffix("\n}")

    def weights(self, name: str) -> Any:
        """A function with one `const` for each value in a weight file, and nothing else."""
        start, end = self._spans[name]
        parser = _Parser(self._text, self._where, start)
        message = parser.heading()
        block = message.block_specializations[message.opset]
        for blob in _BLOB.finditer(self._text, start, end):
            # Its value starts at its tensor type or, if it is a scalar, after the `=`.
            tensor = self._text.rfind("tensor<", parser.at, blob.start())
            scalar = self._text.rfind("= ", parser.at, blob.start()) + len("= ")
            parser.move_to(max(tensor, scalar, parser.at))
            parser.value(block.operations.add(type="const").attributes["val"])
        return message


class _Parser(ValueParser):
    def heading(self) -> Any:
        message = proto.module("MIL").Function()
        self.expect("func")
        self.name()
        self.expect("<")
        start, opset = self.at, self.name()
        if opset not in OPSETS:
            if re.fullmatch(r"ios\d+", opset):
                raise UnsupportedError(f"{self.where}: the opset {opset} is not supported.")
            raise self.unexpected("an opset such as ios18", start)
        message.opset = OPSETS[opset]
        self.expect(">", "(")
        for _ in self.items(")"):
            self._variable(message.inputs.add())
        self.attributes(message.attributes)
        return message

    def function(self) -> Any:
        message = self.heading()
        self._body(message.block_specializations[message.opset])
        self.expect(";")
        return message

    def attributes(self, attributes: Any) -> None:
        if self.take("["):
            for _ in self.items("]"):
                self.value(self._entry(attributes))

    def _entry(self, entries: Any) -> Any:
        start, name = self.at, self.name()
        if name in entries:
            raise self.error(f"{name!r} is given twice", start)
        self.expect("=")
        return entries[name]

    def _variable(self, message: Any) -> None:
        message.type.CopyFrom(self.type().message)
        message.name = self.name()

    def _body(self, block: Any) -> None:
        self.expect("{")
        self.descend()
        while not self.take("}"):
            self._statement(block.operations.add())
        self.ascend()
        self.expect("->", "(")
        block.outputs.extend([self.name() for _ in self.items(")")])

    def _statement(self, op: Any) -> None:
        if not _CALL.match(self.text, self.at):
            for _ in self.items("="):
                self._variable(op.outputs.add())
        op.type = self.name()
        self.expect("(")
        for _ in self.items(")"):
            operands = self._entry(op.inputs).arguments
            for _ in self.items(")") if self.take("(") else (None,):
                if _VALUE.match(self.text, self.at):
                    self.value(operands.add().value)
                else:
                    operands.add().name = self.name()
        self.attributes(op.attributes)
        while self.sees(("{", "(")):
            block = op.blocks.add()
            for _ in self.items(")") if self.take("(") else ():
                self._variable(block.inputs.add())
            self._body(block)
        self.expect(";")
