"""A JSON schema as pydantic or zod writes it, reduced to what llguidance can enforce."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import regex
from llguidance import LLMatcher

from mlprogram import InputError

# With free white space, a small model can fill its whole reply with it.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LARGEST = 2**53 - 1  # llguidance makes no pattern for bounds far beyond it, such as int64's
_LOWER, _UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_INNER_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties")
_ALTERNATIVES = ("anyOf", "oneOf", "allOf")
_UUID = "^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"


class SchemaError(InputError):
    """A JSON schema is malformed, or asks for what cannot be enforced."""


class Grammar(NamedTuple):
    """`unenforced` says which parts of the schema an answer may still break."""

    source: str
    unenforced: tuple[str, ...] = ()


def grammar_of(schema: Mapping[str, Any]) -> Grammar:
    try:
        source = _compiled(schema)
        if not LLMatcher.validate_grammar(source):
            return Grammar(source)
        notes = list[str]()
        source = _compiled(_reduced(schema, schema, notes), lenient=True)
    except (ValueError, TypeError, RecursionError) as error:
        raise unusable(str(error)) from error
    is_error, messages = LLMatcher.validate_grammar_with_warnings(source)
    if is_error:
        raise unusable(messages[0])
    return Grammar(source, tuple(dict.fromkeys(notes + messages)))


def unusable(message: str) -> SchemaError:
    return SchemaError(f"The JSON schema cannot be used: {_cause(message)}")


def _cause(message: str) -> str:
    """For a regular expression, llguidance's first line is only a heading."""
    found = re.search(r"^error: (.*)", message, re.MULTILINE)
    return f"in a pattern, {found[1]}" if found else message.partition("\n")[0]


def _compiled(schema: Any, *, lenient: bool = False) -> str:
    options: Any = _SPACING | {"lenient": lenient}
    return LLMatcher.grammar_from_json_schema(json.dumps(schema), options)


def _reduced(schema: Any, root: Mapping[str, Any], notes: list[str]) -> Any:
    """What can be said in another way is. What a lenient llguidance would still refuse goes."""
    if isinstance(schema, list):
        return [_reduced(each, root, notes) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    root = schema if "$id" in schema else root
    result = _with_listed_keys(dict(schema), root)
    if version := re.fullmatch(r"uuid([1-8])", str(result.get("format"))):
        del result["format"]
        result.setdefault("pattern", _UUID.format(version[1]))
    _narrow_bounds(result)
    for key in _NAMED_SCHEMAS:
        if isinstance(result.get(key), Mapping):
            result[key] = {name: _reduced(each, root, notes) for name, each in result[key].items()}
    for key in result.keys() & {*_INNER_SCHEMAS, *_ALTERNATIVES}:
        result[key] = _reduced(result[key], root, notes)
    _drop_refused(result, notes)
    return result


def _with_listed_keys(schema: dict[str, Any], root: Mapping[str, Any]) -> dict[str, Any]:
    """`propertyNames` says nothing if any string will do. With an enum, it lists properties."""
    names = schema.get("propertyNames")
    with suppress(LookupError, TypeError, AttributeError):
        _, group, name = names["$ref"].split("/")[-3:]  # type: ignore[index]
        names = root[group][name]
    others = {key: value for key, value in schema.items() if key != "propertyNames"}
    if names == {"type": "string"}:
        return others
    is_map = schema.keys().isdisjoint({"properties", "patternProperties"})
    if is_map and isinstance(names, Mapping) and isinstance(names.get("enum"), list):
        listed = dict.fromkeys(map(str, names["enum"]), schema.get("additionalProperties", {}))
        return others | {"properties": listed, "additionalProperties": False}
    return schema


def _narrow_bounds(schema: dict[str, Any]) -> None:
    """A bound that is moved inward admits nothing that the schema forbids."""
    bounds = {k: schema[k] for k in (*_LOWER, *_UPPER) if isinstance(schema.get(k), int | float)}
    narrowed = {
        k: max(v, -_LARGEST) if k in _LOWER else min(v, _LARGEST) for k, v in bounds.items()
    }
    if all(abs(value) <= _LARGEST for value in narrowed.values()):
        schema.update(narrowed)


def _drop_refused(schema: dict[str, Any], notes: list[str]) -> None:
    """Each group of keywords is tried alone. One that is malformed stays, to be refused."""

    def refusal(kind: Any, keys: list[str]) -> str:
        alone = {"type": kind} | {key: schema[key] for key in keys}
        return LLMatcher.validate_grammar(_compiled(alone)) if keys else ""

    if _is_regex(schema.get("pattern")) and (cause := refusal("string", ["pattern"])):
        notes.append(f"{schema.pop('pattern')}: {_cause(cause)}")
    bounds = [key for key in (*_LOWER, *_UPPER) if key in schema]
    if "Failed to generate" in (cause := refusal(schema.get("type", "number"), bounds)):
        notes.append(_cause(cause))
        for key in bounds:
            del schema[key]
    patterns = schema.get("patternProperties")
    if isinstance(patterns, Mapping) and patterns and all(map(_is_regex, patterns)):
        keys_alone = {"type": "object", "patternProperties": dict.fromkeys(patterns, True)}
        if cause := LLMatcher.validate_grammar(_compiled(keys_alone)):
            notes.append(f"patternProperties: {_cause(cause)}")
            schema["additionalProperties"] = {"anyOf": [*schema.pop("patternProperties").values()]}


def _is_regex(pattern: Any) -> bool:
    """The `regex` module reads JavaScript's named groups and Unicode classes too."""
    try:
        regex.compile(pattern)
    except (regex.error, TypeError):
        return False
    return True
