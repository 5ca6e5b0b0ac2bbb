"""Ollama's chat and generate."""

import time
from collections.abc import AsyncIterator, Callable
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator
from starlette.responses import Response

from coreml_serve import durations
from coreml_serve.core.catalog import Model
from coreml_serve.errors import RequestError
from coreml_serve.jobs import Message, Text, Write, Written
from coreml_serve.protocols import chat, replies
from coreml_serve.protocols.bodies import Settings, String, Unsupported, Whole, refuse, shown
from coreml_serve.protocols.exchange import (
    LINES,
    Exchange,
    Json,
    dumps,
    json_response,
    route,
    streamed,
)

Shape = Callable[[Text, Written | None], Json]
"""A frame's own fields, for some text, and in the last frame for the result."""


class _Options(chat.Sampling):
    num_predict: Whole = 0

    @field_validator("seed")
    @classmethod
    def _negative_is_none(cls, seed: int) -> int | None:
        return None if seed < 0 else seed


class _Request(Settings):
    model: String
    options: _Options = Field(default_factory=_Options)
    stream: bool = True
    truncate: bool = True
    think: Literal[True, False, "low", "medium", "high", "max"] | None = None
    format: dict[str, Any] | None = None
    keep_alive: float | None = None
    logprobs: Unsupported = None

    @field_validator("format", mode="before")
    @classmethod
    def _as_schema(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return given
        if given not in ("", "json"):
            raise ValueError('expected "json" or a JSON schema')
        return chat.ANY_OBJECT if given else None

    @field_validator("keep_alive", mode="before")
    @classmethod
    def _in_seconds(cls, given: Any) -> float:
        if (seconds := durations.seconds(given)) is None:
            raise ValueError(f"expected {durations.EXPECTED}")
        return seconds


class _ChatRequest(chat.Conversation, _Request):
    pass


class _GenerateRequest(_Request):
    prompt: String = ""
    system: String = ""
    raw: bool = False
    context: list[Any] = Field(default_factory=list)
    template: Annotated[
        Any, refuse("a request's template is never rendered. Send a raw prompt.")
    ] = None
    suffix: Unsupported = None
    images: Unsupported = None

    def earlier_turns(self) -> list[Message]:
        """Clients only hand `context` back, so it holds the turns as JSON, and not as ids."""
        try:
            return (
                chat.Conversation.parse(bytes(self.context).decode()).turns()
                if self.context
                else []
            )
        except (TypeError, ValueError, RequestError):
            message = f"expected that of an answer from this server, found {shown(self.context)}."
            raise RequestError(message, "context") from None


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

    request = exchange.read(_ChatRequest)
    model = exchange.service.catalog.find(request.model)
    if not request.messages:
        return await _load_or_unload(exchange, request, model, shape)
    job = _job(request, model, request.turns(), **chat.tool_options(model, request.tools))
    return await _answer(exchange, request, model, job, shape)


async def _generate(exchange: Exchange) -> Response:
    def shape(text: Text, written: Written | None) -> Json:
        said.append(text.answer)
        frame = {"response": text.answer} | _thinking(text)
        if written and not request.raw:
            turns = [*messages, {"role": "assistant", "content": "".join(said)}]
            frame["context"] = list(dumps({"messages": turns}).encode())
        return frame

    request, said = exchange.read(_GenerateRequest), list[str]()
    model, messages = exchange.service.catalog.find(request.model), request.earlier_turns()
    if not request.prompt:
        return await _load_or_unload(exchange, request, model, shape)
    if request.system:
        turns = (message for message in messages if message["role"] != "system")
        messages = [{"role": "system", "content": request.system}, *turns]
    if request.raw and messages:
        raise RequestError("a raw prompt takes no system message and no context.", "raw")
    messages.append({"role": "user", "content": request.prompt})
    job = _job(request, model, request.prompt if request.raw else messages, prompt_field="prompt")
    return await _answer(exchange, request, model, job, shape)


def _thinking(text: Text) -> Json:
    return {"thinking": text.thinking} if text.thinking else {}


def _job(request: _Request, model: Model, prompt: str | list[Message], **others: Any) -> Write:
    model.require("completion")
    limit = request.options.num_predict if request.options.num_predict > 0 else None
    can_think = "thinking" in model.description.capabilities
    think = can_think if request.think is None else bool(request.think)
    return Write(
        prompt=prompt,
        options=request.options.for_job(sampling_of(model), limit),
        schema=request.format,
        truncate_to=chat.room_for_reply(model, limit) if request.truncate else None,
        **chat.thinking_options(model, think, "think"),
        **others,
    )


def _frame(request: _Request, own: Json, done_reason: str | None = None) -> Json:
    end = {"done": True, "done_reason": done_reason} if done_reason else {"done": False}
    return {"model": request.model, "created_at": datetime.now(UTC).isoformat(), **own, **end}


async def _load_or_unload(
    exchange: Exchange, request: _Request, model: Model, shape: Shape
) -> Response:
    if request.keep_alive == 0:
        await exchange.service.pool.unload(model)
    else:
        await exchange.submit(model, None, request.keep_alive).next()
    reason = "unload" if request.keep_alive == 0 else "load"
    return json_response(_frame(request, shape(Text(), None), reason))


async def _answer(
    exchange: Exchange, request: _Request, model: Model, job: Write, shape: Shape
) -> Response:
    def last(text: Text) -> Json:
        written: Written = turn.result
        reason = "length" if written.is_cut_short else "stop"
        return _frame(request, shape(text, written), reason) | {
            "total_duration": time.perf_counter_ns() - turn.since_ns,
            "load_duration": turn.load_ns,
            "prompt_eval_count": written.prompt_tokens,
            "prompt_eval_duration": written.prompt_ns,
            "eval_count": written.tokens,
            "eval_duration": written.reply_ns,
        }

    async def frames() -> AsyncIterator[Json]:
        async for text in turn:
            yield _frame(request, shape(text, None))
        yield last(Text())

    turn, headers = await replies.begin(exchange, model, job, request.keep_alive)
    if request.stream:
        return streamed(frames(), error_body, LINES, headers)
    return json_response(last(await replies.whole_text(turn)), headers=headers)


ROUTES = [
    route("/api/chat", _chat, "POST"),
    route("/api/generate", _generate, "POST"),
]
