"""A chat turn or a completion."""

import json
import math
import secrets
import time
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from coreml_model_kit.runtime import ContextError, Reply, SchemaError, Stream, Writer, grammar_of
from coreml_serve.errors import RequestError
from coreml_serve.jobs import Begun, Call, Message, Text, Write, Written
from coreml_serve.worker import schemas
from mlprogram import InputError

_Fits = Callable[[Sequence[Message]], bool]


def write(model: Writer, job: Write, emit: Callable[[object], None]) -> Written:
    try:
        return _write(model, job, emit)
    except ContextError as error:
        raise RequestError(str(error), job.prompt_field, code="context_length_exceeded") from None
    except SchemaError as error:
        raise RequestError(str(error), "tools" if job.must_call else job.schema_field) from None
    except InputError as error:
        raise RequestError(str(error), job.prompt_field) from None


def _write(model: Writer, job: Write, emit: Callable[[object], None]) -> Written:
    steps = thinking_tokens = 0

    def on_thinking(piece: str) -> None:
        nonlocal thinking_tokens
        thinking_tokens = steps + 1
        emit(Text(thinking=piece))

    started, computed = time.perf_counter_ns(), model.computed_tokens
    stream, begun = _begin(model, job, on_thinking)
    emit(begun)
    piece: str | None = next(stream, "")
    prompted, computed = time.perf_counter_ns(), model.computed_tokens - computed
    while piece is not None:
        if piece and not job.must_call:
            emit(Text(piece))
        steps += 1
        piece = next(stream, None)
    reply = stream.finish()
    calls = [(each.name, each.arguments) for each in getattr(reply, "tool_calls", ())]
    if job.must_call and reply.stop_reason == "end":
        call = json.loads(reply.text)
        calls = [(call["name"], call["arguments"])]
    elif job.must_call:
        emit(Text(reply.text))
    return Written(
        is_cut_short=reply.stop_reason in ("length", "context"),
        stop_string=stream.stops.met,
        # Clients keep calls by id, so one that is made twice must get two.
        calls=[Call(secrets.token_hex(5)[:9], *call) for call in calls],
        prompt_tokens=reply.prompt_tokens,
        cached_tokens=reply.prompt_tokens - computed,
        tokens=reply.tokens,
        thinking_tokens=min(thinking_tokens, reply.tokens),
        prompt_ns=prompted - started,
        reply_ns=time.perf_counter_ns() - prompted,
    )


def _begin(
    model: Writer, job: Write, on_thinking: Callable[[str], None]
) -> tuple[Stream[Reply], Begun]:
    schema = schemas.closed(schemas.for_call(job.tools) if job.must_call else job.schema)
    unenforced = () if schema is None else _unenforced(schema, job)
    if isinstance(job.prompt, str):
        return model.complete(job.prompt, schema=schema, **job.options), Begun(0, unenforced)
    asked: dict[str, Any] = {"tools": job.tools} if job.tools else {}
    if job.thinking is not None:
        asked["thinking"] = job.thinking
    messages = job.prompt
    if (most := job.truncate_to) and not _fits(model, messages, asked, math.inf):
        messages = _newest(messages, lambda kept: _fits(model, kept, asked, most))
        if not _fits(model, messages, asked, math.inf):
            messages = _newest_rounds(messages, lambda kept: _fits(model, kept, asked, most))
    if job.can_think:
        asked["on_thinking"] = on_thinking
    options = {**job.options, "stop": ()} if job.must_call else job.options  # a call is no answer
    stream = model.stream(messages, schema=schema, **asked, **options)
    return stream, Begun(len(job.prompt) - len(messages), unenforced)


def _unenforced(schema: Mapping[str, Any], job: Write) -> Sequence[str]:
    notes = grammar_of(schema).unenforced
    if not job.must_call:
        refused = notes if job.is_strict else ()
    else:
        strict = [tool for tool in job.tools if tool["function"].get("strict") is True]
        refused = grammar_of(schemas.for_call(strict)).unenforced if notes and strict else ()
    if refused:
        raise SchemaError(f"This cannot be enforced, as strict demands. {'; '.join(refused)}")
    return notes


def _fits(model: Writer, messages: Sequence[Message], asked: dict[str, Any], most: float) -> bool:
    try:
        return len(model.prompt_ids(messages, **asked)) <= most
    except ContextError:
        return False


def _newest(messages: Sequence[Message], fits: _Fits) -> Sequence[Message]:
    """The system message and the most whole exchanges that fit, or else the last one.

    Cutting before a user's turn keeps the roles in order, and each tool's result with its call.
    """
    system = sum(each["role"] == "system" for each in messages[:1])
    return _cut(messages, system, "user", fits)


def _newest_rounds(exchange: Sequence[Message], fits: _Fits) -> Sequence[Message]:
    """Of one exchange with many rounds of tools: what the user asked, and the latest rounds."""
    roles = [each["role"] for each in exchange]
    asked = roles.index("assistant") if "assistant" in roles else len(roles)
    return _cut(exchange, asked, "assistant", fits)


def _cut(messages: Sequence[Message], kept: int, role: str, fits: _Fits) -> Sequence[Message]:
    """After the first `kept`, drop the fewest messages that make it fit, up to a turn of `role`."""
    cuts = [at for at, each in enumerate(messages) if each["role"] == role and at > kept]
    if not cuts:
        return messages
    start = messages[:kept]
    first = bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda at: fits([*start, *messages[at:]]))
    return [*start, *messages[cuts[first] :]]
