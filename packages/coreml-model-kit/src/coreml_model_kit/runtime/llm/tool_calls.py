"""Reads tool calls, in each syntax that a family writes them in."""

import ast
import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

Tools = Sequence[Mapping[str, Any]] | None
BARE_JSON = "{"
"""The opener of a model, such as Llama, whose calls have no tag and are its whole answer."""

_Call = tuple[str, dict[str, Any]]
_Read = tuple[list[_Call], int]  # some calls, and where they end
_Schemas = Mapping[str, Any] | None  # each offered tool's parameters, by its name

_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError)
_BEFORE_JSON = re.compile(r"[\s;,]*(?:```\w*\s*)?(?=[{\[])")
_MISTRAL = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")
_GEMMA = re.compile(r"\s*call:([\w.-]+)(?=\{)")
_GEMMA_PIECE = re.compile(r'(<escape>|<\|"\|>)(.*?)\1|([^\s{}\[\],:<]+)\s*(?=:)|.', re.S)
_XML_NAME = re.compile(r'\s*name="([^"]+)">')
_XML_PARAMETER = re.compile(
    r'\s*<param name="([^"]+)">(?:<!\[CDATA\[(.*?)\]\]>|(.*?))</param>', re.S
)
_XML_END = re.compile(r"\s*</function>")
_PYTHON = re.compile(r"\s*(?=\[[\w.]+\()")


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """`id` has the nine characters that Mistral's templates insist on."""

    id: str
    name: str
    arguments: dict[str, Any]


def read_calls(text: str, opener: str, tools: Tools = None) -> tuple[ToolCall, ...]:
    """The calls that follow each `opener`. With `tools`, only theirs count.

    As in Ollama, a call is not spoilt by what stands beside it: text, or another that is broken.
    """
    schemas = None if tools is None else _schemas(tools)
    found, at = list[_Call](), 0
    while (at := text.find(opener, at)) >= 0:
        calls, at = _read(text, at if opener == BARE_JSON else at + len(opener), schemas)
        found += [call for call in calls if schemas is None or call[0] in schemas]
        if opener == BARE_JSON:
            break
    return tuple(
        ToolCall(
            id=hashlib.sha256(f"{n} {text}".encode()).hexdigest()[:9], name=name, arguments=given
        )
        for n, (name, given) in enumerate(found)
    )


def _schemas(tools: Sequence[Any]) -> dict[str, Any]:
    """A tool may come without OpenAI's wrapping, as transformers allows."""
    functions = (tool.get("function", tool) for tool in tools if isinstance(tool, Mapping))
    return {str(f.get("name")): f.get("parameters") for f in functions if isinstance(f, Mapping)}


def _read(text: str, at: int, schemas: _Schemas) -> _Read:
    with suppress(*_UNREADABLE):
        if found := _MISTRAL.match(text, at):
            arguments, end = _JSON.raw_decode(text, found.end())
            return [(found[1], _as_object(arguments))], end
        if found := _GEMMA.match(text, at):
            return _read_gemma(found[1], text, found.end())
        if found := _XML_NAME.match(text, at):
            return _read_xml(found[1], text, found.end(), (schemas or {}).get(found[1]))
        if found := _PYTHON.match(text, at):
            return _read_python(text, found.end())
    return _read_json(text, at, schemas)


def _read_json(text: str, at: int, schemas: _Schemas) -> _Read:
    """`{"name": "add", "arguments": {"a": 1}}`, or several, or a list of them."""
    calls = list[_Call]()
    with suppress(*_UNREADABLE):
        while gap := _BEFORE_JSON.match(text, at):
            value, at = _JSON.raw_decode(text, gap.end())
            calls += _calls_in(value, schemas)
    return calls, at


def _calls_in(value: Any, schemas: _Schemas) -> Iterator[_Call]:
    """Small models wrap a call, as under "function", or use the tool's name as its key."""
    if isinstance(value, list):
        for each in value:
            yield from _calls_in(each, schemas)
    elif isinstance(value, dict) and isinstance(value.get("name"), str):
        arguments = value.get("arguments", value.get("parameters"))
        if arguments is not None or value.keys() <= {"name", "arguments", "type", "id"}:
            with suppress(*_UNREADABLE):
                yield value["name"], _as_object(arguments or {})
    elif isinstance(value, dict):
        for key, each in value.items():
            if schemas and key in schemas and isinstance(each, dict):
                yield key, each
            else:
                yield from _calls_in(each, schemas)


def _read_gemma(name: str, text: str, at: int) -> _Read:
    """`call:add{a:1,b:<escape>two<escape>}`: JSON with bare keys, and a token for a quote."""
    pieces, depth = [], 0
    for piece in _GEMMA_PIECE.finditer(text, at):
        string = piece[2] if piece[1] else piece[3]
        pieces.append(piece[0] if string is None else json.dumps(string))
        depth += {"{": 1, "}": -1}.get(piece[0], 0)
        if depth == 0:
            return [(name, _as_object("".join(pieces)))], piece.end()
    raise ValueError("The call has no end.")


def _read_xml(name: str, text: str, at: int, schema: Any) -> _Read:
    """MiniCPM's `<function name="add"><param name="a">1</param></function>`."""
    arguments = {}
    while found := _XML_PARAMETER.match(text, at):
        key, value, at = found[1], found[3] if found[2] is None else found[2], found.end()
        arguments[key] = value if _takes_string(schema, key) else _literal(value)
    if not (end := _XML_END.match(text, at)):
        raise ValueError("The call has no end.")
    return [(name, arguments)], end.end()


def _takes_string(schema: Any, key: str) -> bool:
    """Only the schema tells the string 1 from the number."""
    with suppress(LookupError, TypeError, AttributeError):
        parameter = schema["properties"][key]
        return any("string" in each.get("type", ()) for each in parameter.get("anyOf", [parameter]))
    return False


def _literal(text: str) -> Any:
    """A value in JSON's spelling or in Python's, or else the text."""
    with suppress(*_UNREADABLE):
        return _value(ast.parse(text.strip(), mode="eval").body)
    return text


def _read_python(text: str, at: int) -> _Read:
    """LFM2's `[add(a=1, b="two")]`. It is parsed, and never run."""
    for end in re.compile(r"\)\s*\]").finditer(text, at):  # an earlier one may be in a string
        with suppress(SyntaxError):
            listed = ast.parse(text[at : end.end()], mode="eval").body
            return list(map(_python_call, getattr(listed, "elts", ()))), end.end()
    raise ValueError("The call has no end.")


def _python_call(node: ast.expr) -> _Call:
    if not isinstance(node, ast.Call) or node.args or not all(k.arg for k in node.keywords):
        raise ValueError("Expected a call with named arguments.")
    return ast.unparse(node.func), {str(each.arg): _value(each.value) for each in node.keywords}


def _value(node: ast.expr) -> Any:
    """It goes through JSON, which refuses what a client could not be sent, such as a set."""
    return _JSON.decode(json.dumps(ast.literal_eval(_JsonWords().visit(node))))


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON.decode(node.id))  # true, false or null


def _as_object(arguments: Any) -> dict[str, Any]:
    """They may be JSON in a string, as OpenAI sends them."""
    value = _JSON.decode(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(value, dict):
        raise ValueError("Expected an object.")
    return value


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is no JSON number.")
    return number


_JSON = json.JSONDecoder(parse_float=_finite, parse_constant=_finite, strict=False)
