"""The JSON schemas that replies are held to."""

import json
from collections.abc import Sequence
from typing import Any

from coreml_serve.jobs import Message

_DEFINITIONS = ("$defs", "definitions")
_OPENERS = {"additionalProperties", "patternProperties", "minProperties", "anyOf", "oneOf", "$ref"}


def for_call(tools: Sequence[Message]) -> dict[str, Any]:
    """A call of any of them. With an `$id` of its own, each tool's `$ref`s stay within it."""
    calls = []
    for number, function in enumerate(tool["function"] for tool in tools):
        arguments = {**(function.get("parameters") or {"properties": {}}), "type": "object"}
        arguments["$id"] = f"urn:tool:{number}"
        parts = {"name": {"const": function["name"]}, "arguments": arguments}
        call = {"type": "object", "required": list(parts), "additionalProperties": False}
        calls.append(call | {"properties": parts})
    return {"anyOf": calls}


def closed(schema: Any) -> Any:
    """An object that lists its properties gets no others, as in Ollama.

    Pydantic's schemas leave that open, and a small model then invents keys until its context is
    full. Where several schemas describe one object, closing each would leave no valid answer.
    """
    return schema if '"allOf"' in json.dumps(schema) else _closed(schema)


def _closed(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_closed, schema))
    if not isinstance(schema, dict):
        return schema
    result, listed = dict(schema), schema.get("properties")
    for key in ("properties", *_DEFINITIONS):
        if isinstance(schema.get(key), dict):
            result[key] = {name: _closed(each) for name, each in schema[key].items()}
    for key in ("items", "prefixItems", "additionalProperties", *("anyOf", "oneOf") * (not listed)):
        if key in schema:
            result[key] = _closed(schema[key])
    if isinstance(listed, dict) and _OPENERS.isdisjoint(schema):
        required = schema.get("required", [])
        if isinstance(required, list) and all(str(name) in listed for name in required):
            result["additionalProperties"] = False
    return result
