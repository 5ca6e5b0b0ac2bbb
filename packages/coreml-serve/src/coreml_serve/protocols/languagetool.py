"""LanguageTool's check, over the Russian proofreader. Its offsets are UTF-16 units."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Self
from urllib.parse import parse_qsl

from pydantic import Field, model_validator
from starlette.responses import PlainTextResponse, Response

from coreml_serve.errors import RequestError
from coreml_serve.jobs import Proofread, Sentence
from coreml_serve.protocols.bodies import Body, String, shown
from coreml_serve.protocols.exchange import Exchange, Json, json_response, route

_LONGEST_TEXT = 100_000  # characters, without markup
_CONTEXT = 40  # characters on each side of a match
_RUSSIAN = {"name": "Russian", "code": "ru-RU"}
_RULE = {
    "id": "COREML_RU_SPELLING",
    "description": "Орфография",
    "issueType": "misspelling",
    "category": {"id": "TYPOS", "name": "Опечатки"},
}
_INSTALLED = datetime.fromtimestamp(Path(__file__).stat().st_mtime, UTC)
_SOFTWARE = {
    "name": "coreml-serve",
    "version": version("coreml-serve"),
    "buildDate": f"{_INSTALLED:%Y-%m-%d %H:%M:%S %z}",  # a wheel does not record its own
    "apiVersion": 1,
    "premium": False,
    "status": "",
}


class _Annotation(Body):
    """Text, or markup with the text that it stands for."""

    text: String = ""
    markup: String | None = None
    interpret_as: String = Field(default="", alias="interpretAs")

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        if self.markup is None and "text" not in self.model_fields_set:
            raise ValueError("expected text or markup")
        return self


class _Data(Body):
    text: String | None = None
    annotation: list[_Annotation] | None = Field(default=None, fail_fast=True)

    def parts(self) -> list[_Annotation]:
        if self.annotation is not None:
            return self.annotation
        if self.text is None:
            raise RequestError("expected text or annotation.", "data")
        return [_Annotation(text=self.text)]


@dataclass(frozen=True)
class _Document:
    """`text` has no markup. `offsets` has where each of its characters starts in the request.

    A character that stands in for markup is among the `borrowed`.
    """

    text: str
    offsets: list[int]
    borrowed: set[int]

    def span(self, start: int, end: int) -> tuple[int, int]:
        return self.offsets[start], self.offsets[end - 1] + _units(self.text[end - 1])

    def is_plain(self, start: int, end: int) -> bool:
        """Replacing a word that has markup inside it would delete the markup."""
        first, last = self.span(start, end)
        is_whole = last - first == _units(self.text[start:end])
        return is_whole and self.borrowed.isdisjoint(range(start, end))


def form(exchange: Exchange) -> dict[str, str]:
    """Of the query and the body."""
    try:
        text = f"{exchange.request.scope['query_string'].decode()}&{exchange.text}"
        return dict(parse_qsl(text, keep_blank_values=True, errors="strict", max_num_fields=100))
    except ValueError:
        raise RequestError("expected a form in UTF-8, of at most 100 fields.", "body") from None


async def _check(exchange: Exchange) -> Response:
    given = form(exchange)
    if given.get("language", "").lower() not in ("ru", "ru-ru", "auto"):
        message = f"expected ru, ru-RU or auto, found {shown(given.get('language'))}."
        raise RequestError(message, "language")
    document = _read(given)
    if not (models := exchange.service.catalog.able("proofreading")):
        raise RequestError("no bundle on this server proofreads it.", "language")
    sentences: list[Sentence] = []
    if _is_rule_on(given) and document.text.strip():
        sentences = (await exchange.submit(models[0], Proofread(document.text)).next()).result
    letters = sum(map(str.isalpha, document.text))
    share = len(re.findall("[а-яё]", document.text, re.IGNORECASE)) / (letters or 1)
    return json_response(
        {
            "software": _SOFTWARE,
            "warnings": {"incompleteResults": not all(each.is_checked for each in sentences)},
            "language": _RUSSIAN | {"detectedLanguage": _RUSSIAN | {"confidence": round(share, 2)}},
            "matches": [match for each in sentences for match in _matches(document, each)],
            "sentenceRanges": [document.span(each.start, each.end) for each in sentences],
        }
    )


def _is_rule_on(given: dict[str, str]) -> bool:
    def listed(state: str) -> set[str]:
        names = f"{given.get(f'{state}Rules', '')},{given.get(f'{state}Categories', '')}"
        return set(filter(None, map(str.strip, names.split(","))))

    ours, enabled, disabled = {_RULE["id"], "TYPOS"}, listed("enabled"), listed("disabled")
    if given.get("enabledOnly") not in ("true", "yes"):
        return ours.isdisjoint(disabled)
    if disabled or not enabled:
        raise RequestError(
            "expected enabled rules or categories, and no disabled ones.", "enabledOnly"
        )
    return not ours.isdisjoint(enabled)


def _read(given: dict[str, str]) -> _Document:
    if ("text" in given) == ("data" in given):
        raise RequestError("expected exactly one of text and data.", "text")
    data = _Data.parse(given["data"], "data") if "data" in given else _Data(text=given["text"])
    characters, offsets, borrowed, at = list[str](), list[int](), set[int](), 0
    for part in data.parts():
        markup = part.markup
        text = part.text if markup is None else part.interpret_as
        if len(characters) + len(text) > _LONGEST_TEXT:
            message = f"expected at most {_LONGEST_TEXT} characters, found more."
            raise RequestError(message, "data" if "data" in given else "text", 413, "too_large")
        for character in text:
            offsets.append(at)
            if markup is None:
                at += _units(character)
            else:
                borrowed.add(len(characters))
            characters.append(character)
        at += _units(markup or "")
    return _Document("".join(characters), offsets, borrowed)


def _matches(document: _Document, sentence: Sentence) -> Iterator[Json]:
    text = document.text
    for start, end, replacement in sentence.corrections:
        if document.is_plain(start, end):
            before, length = text[max(start - _CONTEXT, 0) : start], _units(text[start:end])
            context = (before + text[start : end + _CONTEXT]).replace("\n", " ")
            yield {
                "message": "Возможно, это опечатка.",
                "shortMessage": "Опечатка",
                "replacements": [{"value": replacement}],
                "offset": document.offsets[start],
                "length": length,
                "context": {"text": context, "offset": _units(before), "length": length},
                "sentence": text[sentence.start : sentence.end],
                "type": {"typeName": "UnknownWord"},
                "rule": _RULE,
                "ignoreForIncompleteSentence": False,
                "contextForSureMatch": 0,
            }


def _units(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2


async def _languages(exchange: Exchange) -> Response:
    russian = {"name": "Russian", "code": "ru", "longCode": "ru-RU"}
    return json_response([russian] if exchange.service.catalog.able("proofreading") else [])


async def _longest(_: Exchange) -> Response:
    return PlainTextResponse(str(_LONGEST_TEXT))


async def _info(_: Exchange) -> Response:
    return json_response({"software": _SOFTWARE})


async def _health(_: Exchange) -> Response:
    return PlainTextResponse("OK")


ROUTES = [
    route("/v2/check", _check, "GET", "POST"),
    route("/v2/languages", _languages),
    route("/v2/maxtextlength", _longest),
    route("/v2/info", _info),
    route("/v2/healthcheck", _health),
]
