"""Ollama's chat and generate."""

import logging
import time
from collections.abc import AsyncIterator, Callable
from datetime import UTC, datetime
from typing import Any

from starlette.responses import Response

from coreml_serve import durations
from coreml_serve.core.catalog import Model
from coreml_serve.errors import RequestError, unsupported
from coreml_serve.jobs import Begun, Message, Text, Write, Written
from coreml_serve.protocols import chat
from coreml_serve.protocols.exchange import Exchange, Json, Routes, dumps, json_response, streamed
from coreml_serve.protocols.fields import Fields, expected

_log = logging.getLogger(__name__)

Shape = Callable[[Text, Written | None], Json]
"""A frame's own fields, for some text, and in the last frame for the result."""


def sampling_of(model: Model) -> dict[str, float]:
    """Ollama's defaults, under the checkpoint's own."""
    defaults = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.0}
    return {**defaults, **model.description.sampling}


def error_body(error: RequestError) -> Json:
    return {"error": str(error)}


async def _chat(exchange: Exchange) -> Response:
    def shape(text: Text, written: Written | None) -> Json:
        message: Json = {"role": "assistant", "content": text.answer} | _thinking(text)
        if written and written.calls:
            message["tool_calls"] = [
                {"id": c.id, "function": {"index": i, "name": c.name, "arguments": c.arguments}}
                for i, c in enumerate(written.calls)
            ]
        return {"message": message}

    fields = exchange.fields
    model = exchange.service.catalog.find(fields.need("model", str))
    if not fields.get("messages", list):
        return await _load_or_unload(exchange, model, shape)
    messages = chat.require_messages(chat.read_messages(fields))
    job = _job(fields, model, messages, tools=chat.read_tools(fields, model))
    return await _answer(exchange, model, job, shape)


async def _generate(exchange: Exchange) -> Response:
    def shape(text: Text, written: Written | None) -> Json:
        said.append(text.answer)
        frame = {"response": text.answer} | _thinking(text)
        if written and not is_raw:
            turns = [*messages, {"role": "assistant", "content": "".join(said)}]
            frame["context"] = list(dumps({"messages": turns}).encode())
        return frame

    fields, said = exchange.fields, list[str]()
    model = exchange.service.catalog.find(fields.need("model", str))
    if fields.values.get("template"):
        raise unsupported("template", "a request's template is never rendered. Send a raw prompt.")
    fields.refuse("suffix", "images")
    is_raw, messages = fields.get("raw", bool), _context(fields)
    if not (prompt := fields.get("prompt", str)):
        return await _load_or_unload(exchange, model, shape)
    if system := fields.get("system", str):
        turns = (message for message in messages if message["role"] != "system")
        messages = [{"role": "system", "content": system}, *turns]
    if is_raw and messages:
        raise RequestError("a raw prompt takes no system message and no context.", "raw")
    messages.append({"role": "user", "content": prompt})
    job = _job(fields, model, prompt if is_raw else messages, prompt_field="prompt")
    return await _answer(exchange, model, job, shape)


def _context(fields: Fields) -> list[Message]:
    """Clients only hand it back. So it holds the turns as JSON, which a template can be given."""
    if not (numbers := fields.get("context", list)):
        return []
    try:
        return chat.read_messages(Fields.parse(bytes(numbers).decode()))
    except (TypeError, ValueError, RequestError):
        raise expected("the context of an answer from this server", numbers, "context") from None


def _thinking(text: Text) -> Json:
    return {"thinking": text.thinking} if text.thinking else {}


def _job(fields: Fields, model: Model, prompt: str | list[Message], **others: Any) -> Write:
    model.require("completion")
    fields.refuse("logprobs")
    options, context = fields.child("options"), model.description.context
    seed, limit = options.whole("seed"), max(options.whole("num_predict") or 0, 0)
    seed = None if seed is None or seed < 0 else seed
    think = fields.values.get("think", "thinking" in model.description.capabilities)
    if not isinstance(think, bool):
        fields.choice("think", ("low", "medium", "high", "max"))
    if not isinstance(schema := fields.values.get("format", ""), dict):
        if schema not in ("", "json"):
            raise expected('"json" or a JSON schema', schema, "format")
        schema = chat.ANY_OBJECT if schema else None
    # Nothing shifts the context during a reply, so a chat that must be cut gets room for one.
    most = context - min(limit or context, context // 4)
    return Write(
        prompt=prompt,
        options=chat.read_sampling(
            options, sampling_of(model), seed=seed, max_tokens=limit or None
        ),
        schema=schema,
        truncate_to=None if fields.get("truncate", bool) is False else most,
        **chat.thinking_options(model, bool(think), "think"),
        **others,
    )


def _keep_alive(fields: Fields) -> float | None:
    if (given := fields.values.get("keep_alive")) is None:
        return None
    if (seconds := durations.seconds(given)) is None:
        raise expected(durations.EXPECTED, given, "keep_alive")
    return seconds


def _frame(exchange: Exchange, own: Json, done_reason: str | None = None) -> Json:
    start = {"model": exchange.fields.values["model"], "created_at": datetime.now(UTC).isoformat()}
    return (
        start
        | own
        | ({"done": True, "done_reason": done_reason} if done_reason else {"done": False})
    )


async def _load_or_unload(exchange: Exchange, model: Model, shape: Shape) -> Response:
    if (keep_alive := _keep_alive(exchange.fields)) == 0:
        await exchange.service.pool.unload(model)
    else:
        await exchange.submit(model, None, keep_alive).next()
    reason = "unload" if keep_alive == 0 else "load"
    return json_response(_frame(exchange, shape(Text(), None), reason))


async def _answer(exchange: Exchange, model: Model, job: Write, shape: Shape) -> Response:
    def last(text: Text) -> Json:
        written: Written = turn.result
        reason = "length" if written.is_cut_short else "stop"
        return _frame(exchange, shape(text, written), reason) | {
            "total_duration": time.perf_counter_ns() - turn.since_ns,
            "load_duration": turn.load_ns,
            "prompt_eval_count": written.prompt_tokens,
            "prompt_eval_duration": written.prompt_ns,
            "eval_count": written.tokens,
            "eval_duration": written.reply_ns,
        }

    async def frames() -> AsyncIterator[Json]:
        async for text in turn:
            yield _frame(exchange, shape(text, None))
        yield last(Text())

    is_streamed = exchange.fields.get("stream", bool) is not False
    turn = exchange.submit(model, job, _keep_alive(exchange.fields))
    begun: Begun = await turn.next()
    if is_streamed:
        response = streamed(frames(), error_body, as_events=False)
    else:
        response = json_response(last(await chat.whole_text(turn)))
    if dropped := begun.dropped_messages:
        _log.warning("%s: the oldest %d messages of a chat did not fit.", model.name, dropped)
        response.headers["x-dropped-messages"] = str(dropped)
    return response


ROUTES: Routes = {("POST", "/api/chat"): _chat, ("POST", "/api/generate"): _generate}
