"""A request's JSON, read so that every refusal names its field."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from bundle_spec.internal import FileError, parse_json
from coreml_serve.errors import RequestError, unsupported

_T = TypeVar("_T")
_KINDS = {str: "a string", bool: "true or false", list: "a list", dict: "an object"}


class Fields:
    """A JSON object. A null is the same as a field that is left out."""

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise expected("an object", value, path or "body")
        self.values: dict[str, Any] = {k: v for k, v in value.items() if v is not None}
        self._path = path

    @classmethod
    def parse(cls, text: str, path: str = "") -> "Fields":
        try:
            return cls(parse_json(text, "JSON"), path)
        except FileError as error:
            raise RequestError(str(error), path or "body", code="invalid_json") from None

    def name(self, key: str) -> str:
        return f"{self._path}.{key}" if self._path else key

    def get(self, key: str, kind: type[_T]) -> _T | None:
        return self.need(key, kind) if key in self.values else None

    def need(self, key: str, kind: type[_T]) -> _T:
        if not isinstance(value := self.values.get(key), kind):
            raise expected(_KINDS[kind], value, self.name(key))
        if isinstance(value, str):
            require_unicode(value, self.name(key))
        return value

    def number(self, key: str, least: float, most: float) -> float | None:
        value = self.values.get(key)
        if value is not None and not (type(value) in (int, float) and least <= value <= most):
            raise expected(f"a number from {least:g} to {most:g}", value, self.name(key))
        return value

    def whole(self, key: str, least: float = -math.inf) -> int | None:
        if (value := self.values.get(key)) is None:
            return None
        if type(value) not in (int, float) or value != int(value) or value < least:
            bound = f" from {least} up" if least > -math.inf else ""
            raise expected(f"a whole number{bound}", value, self.name(key))
        return int(value)

    def choice(self, key: str, choices: Sequence[_T], default: _T | None = None) -> _T:
        if (value := self.values.get(key, default)) not in choices:
            raise expected(f"one of {', '.join(map(str, choices))}", value, self.name(key))
        return choices[choices.index(value)]

    def child(self, key: str) -> "Fields":
        return Fields(self.values.get(key, {}), self.name(key))

    def children(self, key: str) -> Iterator["Fields"]:
        for index, value in enumerate(self.get(key, list) or ()):
            yield Fields(value, f"{self.name(key)}[{index}]")

    def refuse(self, *keys: str) -> None:
        """Ignoring these would give a wrong answer. Clients send them empty when unused."""
        for key in keys:
            if self.values.get(key):
                raise unsupported(self.name(key))


def expected(what: str, found: Any, field: str) -> RequestError:
    shown = "nothing" if found is None else json.dumps(found)
    return RequestError(f"expected {what}, found {shown[:40]}{'...' * (len(shown) > 40)}.", field)


def require_unicode(text: str, field: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        message = f"character {error.start} is half of a UTF-16 surrogate pair."
        raise RequestError(message, field) from None
