"""What the requests' pydantic models are made of. Every refusal names its field."""

import json
import logging
from functools import lru_cache
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    model_validator,
)

from bundle_spec import FileError
from bundle_spec.strict_json import parse_json
from coreml_serve.errors import RequestError, unsupported

_SHOWN = 40  # characters of a wrong value
_MOST_NAMED = 16  # of a request's ignored fields

_log = logging.getLogger(__name__)


class UnsupportedValueError(ValueError):
    """A value that the protocol allows, but that this server cannot honour."""


class Body(BaseModel):
    """A JSON object. Unknown fields are ignored, and a null is a field that is left out."""

    model_config = ConfigDict(strict=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("expected an object")
        return {key: value for key, value in given.items() if value is not None}

    @classmethod
    def parse(cls, text: str, field: str = "") -> Self:
        """`field` is where the text came from, if it is not the request's body."""
        try:
            return cls.of(parse_json(text, "JSON"), field)
        except FileError as error:
            raise RequestError(str(error), field or "body", code="invalid_json") from None

    @classmethod
    def of(cls, value: Any, field: str = "") -> Self:
        try:
            return cls.model_validate(value)
        except ValidationError as errors:
            error = errors.errors(include_url=False)[0]
        steps = (f"[{each}]" if isinstance(each, int) else f".{each}" for each in error["loc"])
        field = (field + "".join(steps)).removeprefix(".") or "body"
        if isinstance(cause := error.get("ctx", {}).get("error"), UnsupportedValueError):
            raise unsupported(field, str(cause))
        if error["type"] == "missing":
            raise RequestError("expected a value, found nothing.", field)
        wanted = error["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
        raise RequestError(f"{wanted}, found {shown(error['input'])}.", field)


class Settings(Body):
    """Its unknown fields are ignored too, but the log names them: one may be a misspelt option."""

    @model_validator(mode="before")
    @classmethod
    def _name_unknown(cls, given: Any) -> Any:
        if isinstance(given, dict):
            known = {field.alias or name for name, field in cls.model_fields.items()}
            unknown = [
                key for key, value in given.items() if key not in known and value is not None
            ]
            for key in unknown[:_MOST_NAMED]:
                _log_once(shown(key))
        return given


@lru_cache(maxsize=256)
def _log_once(name: str) -> None:
    _log.warning("Requests have the field %s, which this server ignores.", name)


def shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."


def refuse(message: str = "this server does not support it.") -> AfterValidator:
    """For a field whose neglect would give a wrong answer. Clients send it empty when unused."""

    def check(value: Any) -> Any:
        if value:
            raise UnsupportedValueError(message)
        return value

    return AfterValidator(check)


def only(*kinds: str) -> AfterValidator:
    """For the type of a part, where the protocol has others too, such as images."""

    def check(kind: str) -> str:
        if kind not in kinds:
            raise UnsupportedValueError(
                f"this server takes only {', '.join(kinds)}; found {shown(kind)}."
            )
        return kind

    return AfterValidator(check)


def require_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"character {error.start} is half of a UTF-16 surrogate pair") from None
    return text


def _without_point(number: Any) -> Any:
    """Some clients write every number with a point."""
    return int(number) if isinstance(number, float) and number.is_integer() else number


String = Annotated[str, AfterValidator(require_unicode)]
Whole = Annotated[int, BeforeValidator(_without_point)]
Unsupported = Annotated[Any, refuse()]
