"""JSON Schema checks. Nothing is ever fetched."""

import json
from collections.abc import Iterator
from functools import cache
from importlib import resources
from typing import Any


@cache
def builtin(name: str) -> dict[str, Any]:
    """One of the spec's own schemas."""
    return json.loads((resources.files("bundle_spec") / f"schemas/{name}.schema.json").read_bytes())


def violations(document: Any, schema: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The JSON pointer and a message for each place where `document` breaks `schema`."""
    # Imported here, since it would double the time that `--help` takes.
    from jsonschema import Draft202012Validator
    from referencing import Registry

    for error in Draft202012Validator(schema, registry=Registry()).iter_errors(document):
        yield to_pointer(*error.absolute_path), error.message


def to_pointer(*keys: str | int) -> str:
    return "".join("/" + str(key).replace("~", "~0").replace("/", "~1") for key in keys)


def follow_pointer(document: Any, pointer: str) -> Any:
    """The value at a JSON pointer, or None."""
    for token in pointer.split("/")[1:]:
        if isinstance(document, dict):
            document = document.get(token.replace("~1", "/").replace("~0", "~"))
        elif isinstance(document, list) and token.isdecimal() and int(token) < len(document):
            document = document[int(token)]
        else:
            return None
    return document
