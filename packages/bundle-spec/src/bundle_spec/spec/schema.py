"""JSON Schema checks. Nothing is ever fetched."""

import json
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from bundle_spec.errors import BundleError, FileError
from bundle_spec.spec.rules import broken
from mlprogram import Finding


class Violation(NamedTuple):
    pointer: str
    message: str
    expected: str
    found: str

    def finding(self, rule: str, file: str) -> Finding:
        where = f"{file}#{self.pointer}"
        return broken(rule, where, self.message, expected=self.expected, found=self.found)


@cache
def builtin(name: str) -> dict[str, Any]:
    """One of the spec's own schemas."""
    return json.loads((resources.files("bundle_spec") / f"schemas/{name}.schema.json").read_bytes())


def violations(
    document: Any, schema: Any, *, siblings: Mapping[str, Any] | None = None
) -> Iterator[Violation]:
    """Each place where `document` breaks `schema`, which may refer to `siblings` by file name."""
    # Imported here, since it would double the time that `--help` takes.
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    registry: Registry[Any] = Registry().with_resources(
        (name, DRAFT202012.create_resource(each)) for name, each in (siblings or {}).items()
    )
    try:
        for error in _validator()(schema, registry=registry).iter_errors(document):
            found = brief(error.instance)
            yield Violation(
                pointer=to_pointer(*error.absolute_path),
                message=_cut(error.message.replace(repr(error.instance), found, 1), 200),
                expected=f"{error.validator} {brief(error.validator_value)}",
                found=found,
            )
    except Unresolvable as error:
        raise FileError(f"it refers to {error.ref!r}, which is not in the bundle") from error
    except RecursionError as error:
        raise FileError("it refers to itself without end") from error


def builtin_violations(document: Any, name: str) -> tuple[Violation, ...]:
    """Each place where `document` breaks one of the spec's own schemas."""
    return _builtin_violations(json.dumps(document), name)


# The checks are slow, and one command reads the same manifest, probes and schemas several times.
@lru_cache(maxsize=32)
def _builtin_violations(text: str, name: str) -> tuple[Violation, ...]:
    return tuple(violations(json.loads(text), builtin(name)))


def faults_of(schema: Any) -> tuple[Violation, ...]:
    """Each place where `schema` is not JSON Schema 2020-12."""
    return _faults_of(json.dumps(schema))


@lru_cache(maxsize=32)
def _faults_of(text: str) -> tuple[Violation, ...]:
    from jsonschema import Draft202012Validator as Stock

    checker = Stock(Stock.META_SCHEMA, format_checker=Stock.FORMAT_CHECKER)
    faults = []
    for error in checker.iter_errors(json.loads(text)):
        pointer, message = to_pointer(*error.absolute_path), _cut(error.message, 200)
        faults.append(Violation(pointer, message, "JSON Schema", brief(error.instance)))
    return tuple(faults)


def require(document: Any, name: str, path: Path) -> None:
    """Raise unless the document at `path` fits one of the spec's own schemas."""
    for violation in builtin_violations(document, name):
        raise BundleError(
            f"{path}#{violation.pointer}: {violation.message}. "
            "`coreml-bundle validate` lists every fault."
        )


@cache
def _validator() -> Any:
    """JSON Schema 2020-12, except that 1.0 is no integer: it is not one to many decoders."""
    from jsonschema import Draft202012Validator, validators

    types = Draft202012Validator.TYPE_CHECKER.redefine("integer", lambda _, x: type(x) is int)
    extend: Any = validators.extend
    return extend(Draft202012Validator, type_checker=types)


def brief(value: Any) -> str:
    """A JSON value, short enough for a message."""
    return _cut(json.dumps(value, ensure_ascii=False), 100)


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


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
