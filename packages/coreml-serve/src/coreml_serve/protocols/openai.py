"""OpenAI's models, chat completions and completions."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, Literal

from pydantic import Field, field_validator
from starlette.responses import Response

from coreml_serve.core.catalog import Model
from coreml_serve.core.pool import Turn
from coreml_serve.errors import RequestError, unsupported
from coreml_serve.jobs import Text, Write, Written
from coreml_serve.protocols import chat
from coreml_serve.protocols.bodies import Body, String, Unsupported, Whole
from coreml_serve.protocols.exchange import Exchange, Json, json_response, route, streamed

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
_SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
_COMPLETION_TOKENS = 16  # OpenAI's default: a base model seldom stops by itself


class _StreamOptions(Body):
    include_usage: bool = False


class _Request(chat.Sampling):
    model: String
    stream: bool = False
    stream_options: _StreamOptions = Field(default_factory=_StreamOptions)
    max_completion_tokens: Whole | None = Field(default=None, ge=1)
    max_tokens: Whole | None = Field(default=None, ge=1)
    n: Whole = Field(default=1, ge=1)
    best_of: Whole = Field(default=1, ge=1)
    logprobs: Unsupported = None
    logit_bias: Unsupported = None

    def options(self, model: Model, default_limit: int | None = None) -> dict[str, Any]:
        if max(self.n, self.best_of) > 1:
            raise unsupported("n" if self.n > 1 else "best_of", "a request gets one reply.")
        limit = self.max_completion_tokens or self.max_tokens or default_limit
        return self.for_job({**_SAMPLING, **model.description.sampling}, limit)


class _JsonSchema(Body):
    given: Json = Field(alias="schema")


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
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )
    tool_choice: Any = "auto"
    functions: Unsupported = None
    audio: Unsupported = None

    @field_validator("tool_choice")
    @classmethod
    def _a_word_or_a_tool(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return chat.Tool.model_validate(given)
        if given not in ("auto", "none", "required"):
            raise ValueError("expected auto, none, required or a function")
        return given

    def tool_options(self, model: Model) -> dict[str, Any]:
        choice = self.tool_choice
        tools = [] if choice == "none" else self.tools_for(model)
        if isinstance(choice, chat.Tool):
            tools = [each for each in tools if each["function"]["name"] == choice.function.name]
        must_call = choice not in ("auto", "none")
        if must_call and not tools:
            raise RequestError("it asks for a tool that is not in tools.", "tool_choice")
        return {"tools": tools, "must_call": must_call}


class _CompletionRequest(_Request):
    prompt: String
    suffix: Unsupported = None
    echo: Unsupported = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _a_batch_of_one(cls, given: Any) -> Any:
        return given[0] if isinstance(given, list) and len(given) == 1 else given


def error_body(error: RequestError) -> Json:
    kind = "api_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, kind)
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
    model, effort = _writer(exchange, request), request.reasoning_effort
    job = Write(
        prompt=request.turns(),
        options=request.options(model),
        schema=request.response_format.for_job(),
        schema_field="response_format",
        **request.tool_options(model),
        **chat.thinking_options(model, effort != "none" if effort else None, "reasoning_effort"),
    )
    turn = exchange.submit(model, job)
    if request.stream:
        first = {"delta": {"role": "assistant", "content": ""}}
        return await _stream(request, turn, "chat.completion.chunk", _delta, first)
    return await _whole(request, turn, "chat.completion", _message)


async def _completion(exchange: Exchange) -> Response:
    request = exchange.read(_CompletionRequest)
    model = _writer(exchange, request)
    options = request.options(model, _COMPLETION_TOKENS)
    turn = exchange.submit(
        model, Write(prompt=request.prompt, options=options, prompt_field="prompt")
    )
    answer = _stream if request.stream else _whole
    return await answer(request, turn, "text_completion", lambda text, _: {"text": text.answer})


def _writer(exchange: Exchange, request: _Request) -> Model:
    model = exchange.service.catalog.find(request.model)
    model.require("completion")
    return model


Shape = Callable[[Text, Written | None], Json]
"""A choice's own fields, for some text, and at the end for the result."""


def _parts(text: Text, written: Written | None) -> Json:
    calls = [
        {
            "index": index,
            "id": call.id,
            "type": "function",
            "function": {
                "name": call.name,
                "arguments": json.dumps(call.arguments, ensure_ascii=False),
            },
        }
        for index, call in enumerate(written.calls if written else ())
    ]
    parts = {"content": text.answer, "reasoning": text.thinking, "tool_calls": calls}
    return {key: value for key, value in parts.items() if value}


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


def _choices(own: Json, written: Written | None = None) -> Json:
    reason = None
    if written:
        reason = "length" if written.is_cut_short else "tool_calls" if written.calls else "stop"
    return {"choices": [{"index": 0, **own, "logprobs": None, "finish_reason": reason}]}


def _usage(written: Written) -> Json:
    usage = {
        "prompt_tokens": written.prompt_tokens,
        "completion_tokens": written.tokens,
        "total_tokens": written.prompt_tokens + written.tokens,
        "prompt_tokens_details": {"cached_tokens": written.cached_tokens},
    }
    return {"usage": usage}


async def _whole(request: _Request, turn: Turn, kind: str, shape: Shape) -> Response:
    await turn.next()
    text = await chat.whole_text(turn)
    choices = _choices(shape(text, turn.result), turn.result)
    return json_response(_heading(request, kind) | choices | _usage(turn.result))


async def _stream(
    request: _Request, turn: Turn, kind: str, shape: Shape, first: Json | None = None
) -> Response:
    async def frames() -> AsyncIterator[Json]:
        if first:
            yield heading | _choices(first)
        async for text in turn:
            yield heading | _choices(shape(text, None))
        if turn.result.calls:
            yield heading | _choices(shape(Text(), turn.result))
        yield heading | _choices(shape(Text(), None), turn.result)
        if request.stream_options.include_usage:
            yield heading | {"choices": []} | _usage(turn.result)

    heading = _heading(request, kind)
    await turn.next()
    return streamed(frames(), error_body, as_events=True)


ROUTES = [
    route("/v1/models", _models),
    route("/v1/models/{id:path}", _model),
    route("/v1/chat/completions", _chat, "POST"),
    route("/v1/completions", _completion, "POST"),
]
