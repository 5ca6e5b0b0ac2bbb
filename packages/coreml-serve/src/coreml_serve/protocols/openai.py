"""OpenAI's models, chat completions and completions."""

import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator
from starlette.responses import Response

from coreml_model_kit.runtime import NEW_TURN
from coreml_serve.core.catalog import Model
from coreml_serve.core.pool import Turn
from coreml_serve.errors import RequestError, unsupported
from coreml_serve.jobs import Message, Text, Write, Written
from coreml_serve.protocols import chat, replies
from coreml_serve.protocols.bodies import Body, String, Unsupported, Whole
from coreml_serve.protocols.exchange import EVENTS, Exchange, Json, json_response, route, streamed

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
_SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
_COMPLETION_TOKENS = 16  # OpenAI's default: a base model seldom stops by itself
_MOST_PROMPTS = 256

_Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "ultra", "max"]


class Reasoning(Body):
    """`enabled` is OpenRouter's, which many clients are written for."""

    effort: _Effort | None = None
    enabled: bool | None = None

    @property
    def is_on(self) -> bool | None:
        return self.effort != "none" if self.effort else self.enabled


class _StreamOptions(Body):
    include_usage: bool = False


class _Request(chat.Sampling):
    model: String
    stream: bool = False
    stream_options: _StreamOptions = Field(default_factory=_StreamOptions)
    max_completion_tokens: Whole | None = None
    max_tokens: Whole | None = None
    n: Whole = Field(default=1, ge=1)
    best_of: Whole = Field(default=1, ge=1)
    logprobs: Unsupported = None
    logit_bias: Unsupported = None

    @field_validator("max_completion_tokens", "max_tokens")
    @classmethod
    def _not_zero(cls, limit: int) -> int:
        if not limit:
            raise ValueError("expected 1 or more, or -1 for no limit")
        return limit

    def options(self, model: Model, default_limit: int | None = None) -> dict[str, Any]:
        if max(self.n, self.best_of) > 1:
            raise unsupported("n" if self.n > 1 else "best_of", "a request gets one reply.")
        limit = self.max_completion_tokens or self.max_tokens or default_limit
        return self.for_job(sampling_of(model), limit if limit and limit > 0 else None)


class _JsonSchema(Body):
    given: Json = Field(alias="schema")
    strict: bool = False


class _ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema | None = None

    def for_job(self) -> Json | None:
        if self.type != "json_schema":
            return chat.ANY_OBJECT if self.type == "json_object" else None
        if self.json_schema is None:
            field = "response_format.json_schema.schema"
            raise RequestError("expected a value, found nothing.", field)
        return self.json_schema.given


class _ChatRequest(chat.Conversation, _Request):
    response_format: _ResponseFormat = Field(default_factory=_ResponseFormat)
    reasoning_effort: _Effort | None = None
    reasoning: Reasoning | None = None
    continue_final_message: bool = True
    tool_choice: Any = "auto"
    functions: Unsupported = None
    audio: Unsupported = None

    @field_validator("tool_choice")
    @classmethod
    def _a_word_or_a_tool(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return chat.Tool.model_validate(given)
        if given not in chat.TOOL_CHOICES:
            raise ValueError("expected auto, none, required or a function")
        return given

    def turns(self) -> list[Message]:
        turns = super().turns()
        is_ended = turns[-1]["role"] == "assistant" and not self.continue_final_message
        return [*turns, NEW_TURN] if is_ended else turns

    def tool_options(self, model: Model) -> dict[str, Any]:
        if isinstance(choice := self.tool_choice, chat.Tool):
            return chat.tool_options(model, self.tools, "required", choice.function.name)
        return chat.tool_options(model, self.tools, choice)

    def thinking_options(self, model: Model) -> dict[str, Any]:
        reasoning = self.reasoning or Reasoning(effort=self.reasoning_effort)
        field = "reasoning" if self.reasoning else "reasoning_effort"
        return chat.thinking_options(model, reasoning.is_on, field)


class _CompletionRequest(_Request):
    prompt: Annotated[
        list[String],
        Field(min_length=1, max_length=_MOST_PROMPTS, fail_fast=True),
        BeforeValidator(chat.in_a_list),
    ]
    suffix: Unsupported = None
    echo: Unsupported = None


def sampling_of(model: Model) -> dict[str, float]:
    """OpenAI's defaults, under the checkpoint's own."""
    return {**_SAMPLING, **model.description.sampling}


def error_type(error: RequestError) -> str:
    kind = "api_error" if error.status >= 500 else "invalid_request_error"
    return _ERROR_TYPES.get(error.status, kind)


def error_body(error: RequestError) -> Json:
    kind = error_type(error)
    return {
        "error": {"message": str(error), "type": kind, "param": error.field, "code": error.code}
    }


async def _models(exchange: Exchange) -> Response:
    return json_response({"object": "list", "data": list(map(_listed, exchange.service.catalog))})


async def _model(exchange: Exchange) -> Response:
    return json_response(_listed(exchange.service.catalog.find(exchange.request.path_params["id"])))


def _listed(model: Model) -> Json:
    created = int(model.modified)
    return {"id": model.name, "object": "model", "created": created, "owned_by": "coreml-serve"}


async def _chat(exchange: Exchange) -> Response:
    request = exchange.read(_ChatRequest)
    model, form = chat.writer(exchange, request.model), request.response_format
    job = Write(
        prompt=request.turns(),
        options=request.options(model),
        schema=form.for_job(),
        is_strict=bool(form.json_schema and form.json_schema.strict),
        schema_field="response_format",
        **request.tool_options(model),
        **request.thinking_options(model),
    )
    turn, headers = await replies.begin(exchange, model, job)
    turns = _in_order(exchange, turn)
    if request.stream:
        first = {"delta": {"role": "assistant", "content": ""}}
        chunks = _chunks(request, turns, "chat.completion.chunk", _delta, first)
        return streamed(chunks, error_body, EVENTS, headers)
    return json_response(await _whole(request, turns, "chat.completion", _message), headers=headers)


async def _completion(exchange: Exchange) -> Response:
    request = exchange.read(_CompletionRequest)
    model = chat.writer(exchange, request.model)
    first, *others = (
        Write(
            prompt=each, options=request.options(model, _COMPLETION_TOKENS), prompt_field="prompt"
        )
        for each in request.prompt
    )
    turn, _ = await replies.begin(exchange, model, first)
    turns = _in_order(exchange, turn, others)
    if request.stream:
        return streamed(_chunks(request, turns, "text_completion", _text), error_body, EVENTS)
    return json_response(await _whole(request, turns, "text_completion", _text))


async def _in_order(
    exchange: Exchange, first: Turn, others: Sequence[Write] = ()
) -> AsyncIterator[Turn]:
    """A turn for each choice. One is queued when the last has ended, so none fills the queue."""
    yield first
    for job in others:
        turn, _ = await replies.begin(exchange, first.model, job)
        yield turn


Shape = Callable[[Text, Written | None], Json]
"""A choice's own fields, for some text, and at the end for the result."""


def _parts(text: Text, written: Written | None) -> Json:
    calls = [
        {
            "index": index,
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments_json},
        }
        for index, call in enumerate(written.calls if written else ())
    ]
    parts = {"content": text.answer, "reasoning": text.thinking, "tool_calls": calls}
    return {key: value for key, value in parts.items() if value}


def _text(text: Text, _: Written | None) -> Json:
    return {"text": text.answer}


def _delta(text: Text, written: Written | None) -> Json:
    return {"delta": _parts(text, written)}


def _message(text: Text, written: Written | None) -> Json:
    parts = _parts(text, written)
    return {
        "message": {"role": "assistant", "content": None if "tool_calls" in parts else ""} | parts
    }


def _heading(request: _Request, kind: str) -> Json:
    id = f"{'chatcmpl' if kind.startswith('chat') else 'cmpl'}-{secrets.token_hex(12)}"
    return {"id": id, "object": kind, "created": int(time.time()), "model": request.model}


def _choice(index: int, own: Json, written: Written | None = None) -> Json:
    reason = None
    if written:
        reason = "length" if written.is_cut_short else "tool_calls" if written.calls else "stop"
    return {"index": index, **own, "logprobs": None, "finish_reason": reason}


def _usage(results: Sequence[Written]) -> Json:
    prompt_tokens = sum(each.prompt_tokens for each in results)
    tokens = sum(each.tokens for each in results)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": tokens,
        "total_tokens": prompt_tokens + tokens,
        "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in results)},
    }


async def _whole(request: _Request, turns: AsyncIterator[Turn], kind: str, shape: Shape) -> Json:
    choices, results = list[Json](), list[Written]()
    async for turn in turns:
        text = await replies.whole_text(turn)
        choices.append(_choice(len(results), shape(text, turn.result), turn.result))
        results.append(turn.result)
    return _heading(request, kind) | {"choices": choices, "usage": _usage(results)}


async def _chunks(
    request: _Request,
    turns: AsyncIterator[Turn],
    kind: str,
    shape: Shape,
    first: Json | None = None,
) -> AsyncIterator[Json]:
    def chunk(own: Json, written: Written | None = None) -> Json:
        return heading | {"choices": [_choice(len(results), own, written)]}

    heading, results = _heading(request, kind), list[Written]()
    async for turn in turns:
        if first:
            yield chunk(first)
        async for text in turn:
            yield chunk(shape(text, None))
        if turn.result.calls:
            yield chunk(shape(Text(), turn.result))
        yield chunk(shape(Text(), None), turn.result)
        results.append(turn.result)
    if request.stream_options.include_usage:
        yield heading | {"choices": [], "usage": _usage(results)}


ROUTES = [
    route("/v1/models", _models),
    route("/v1/models/{id:path}", _model),
    route("/v1/chat/completions", _chat, "POST"),
    route("/v1/completions", _completion, "POST"),
]
