"""OpenAI's models, chat completions and completions."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from starlette.responses import Response

from coreml_serve.core.catalog import Model
from coreml_serve.errors import RequestError, unsupported
from coreml_serve.jobs import Text, Write, Written
from coreml_serve.protocols import chat
from coreml_serve.protocols.exchange import Exchange, Json, Routes, json_response, streamed
from coreml_serve.protocols.fields import Fields

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
_SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
_COMPLETION_TOKENS = 16  # OpenAI's default: a base model seldom stops by itself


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
    fields, model = exchange.fields, _writer(exchange)
    fields.refuse("functions", "audio")
    effort = (
        fields.choice("reasoning_effort", _EFFORTS) if "reasoning_effort" in fields.values else None
    )
    job = Write(
        prompt=chat.require_messages(chat.read_messages(fields)),
        options=_sampling(fields, model, None),
        schema=_schema(fields.child("response_format")),
        schema_field="response_format",
        **_tools(fields, model),
        **chat.thinking_options(model, effort != "none" if effort else None, "reasoning_effort"),
    )
    if fields.get("stream", bool):
        first = {"delta": {"role": "assistant", "content": ""}}
        return await _stream(exchange, model, job, "chat.completion.chunk", _delta, first)
    return await _whole(exchange, model, job, "chat.completion", _message)


async def _completion(exchange: Exchange) -> Response:
    fields, model = exchange.fields, _writer(exchange)
    fields.refuse("suffix", "echo")
    if isinstance(prompts := fields.values.get("prompt"), list) and len(prompts) == 1:
        fields.values["prompt"] = prompts[0]
    options = _sampling(fields, model, _COMPLETION_TOKENS)
    job = Write(prompt=fields.need("prompt", str), options=options, prompt_field="prompt")
    answer = _stream if fields.get("stream", bool) else _whole
    return await answer(exchange, model, job, "text_completion", lambda t, _: {"text": t.answer})


def _writer(exchange: Exchange) -> Model:
    model = exchange.service.catalog.find(exchange.fields.need("model", str))
    model.require("completion")
    return model


def _sampling(fields: Fields, model: Model, default_limit: int | None) -> dict[str, Any]:
    fields.refuse("logprobs", "logit_bias")
    for key in ("n", "best_of"):
        if fields.whole(key, 1) not in (None, 1):
            raise unsupported(key, "a request gets one reply.")
    limit = fields.whole("max_completion_tokens", 1) or fields.whole("max_tokens", 1)
    defaults = {**_SAMPLING, **model.description.sampling}
    return chat.read_sampling(
        fields, defaults, seed=fields.whole("seed"), max_tokens=limit or default_limit
    )


def _schema(form: Fields) -> Json | None:
    kind = form.choice("type", ("text", "json_object", "json_schema"), "text")
    if kind == "json_schema":
        return form.child("json_schema").need("schema", dict)
    return chat.ANY_OBJECT if kind == "json_object" else None


def _tools(fields: Fields, model: Model) -> dict[str, Any]:
    if isinstance(fields.values.get("tool_choice"), dict):
        name = fields.child("tool_choice").child("function").need("name", str)
        tools = [t for t in chat.read_tools(fields, model) if t["function"]["name"] == name]
        choice = "required"
    else:
        choice = fields.choice("tool_choice", ("auto", "none", "required"), "auto")
        tools = [] if choice == "none" else chat.read_tools(fields, model)
    if choice == "required" and not tools:
        raise RequestError("it asks for a tool that is not in tools.", "tool_choice")
    return {"tools": tools, "must_call": choice == "required"}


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


def _heading(exchange: Exchange, kind: str) -> Json:
    id = f"{'chatcmpl' if kind.startswith('chat') else 'cmpl'}-{secrets.token_hex(12)}"
    model = exchange.fields.values["model"]
    return {"id": id, "object": kind, "created": int(time.time()), "model": model}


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


async def _whole(exchange: Exchange, model: Model, job: Write, kind: str, shape: Shape) -> Response:
    turn = exchange.submit(model, job)
    await turn.next()
    text = await chat.whole_text(turn)
    choices = _choices(shape(text, turn.result), turn.result)
    return json_response(_heading(exchange, kind) | choices | _usage(turn.result))


async def _stream(
    exchange: Exchange, model: Model, job: Write, kind: str, shape: Shape, first: Json | None = None
) -> Response:
    async def frames() -> AsyncIterator[Json]:
        if first:
            yield heading | _choices(first)
        async for text in turn:
            yield heading | _choices(shape(text, None))
        if turn.result.calls:
            yield heading | _choices(shape(Text(), turn.result))
        yield heading | _choices(shape(Text(), None), turn.result)
        if wants_usage:
            yield heading | {"choices": []} | _usage(turn.result)

    wants_usage = exchange.fields.child("stream_options").get("include_usage", bool)
    heading, turn = _heading(exchange, kind), exchange.submit(model, job)
    await turn.next()
    return streamed(frames(), error_body, as_events=True)


ROUTES: Routes = {
    ("GET", "/v1/models"): _models,
    ("GET", "/v1/models/{id:path}"): _model,
    ("POST", "/v1/chat/completions"): _chat,
    ("POST", "/v1/completions"): _completion,
}
