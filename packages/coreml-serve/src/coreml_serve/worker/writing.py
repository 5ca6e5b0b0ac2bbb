"""A chat turn or a completion."""

import json
import math
import secrets
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

from coreml_model_kit.runtime import ContextError, Reply, SchemaError, Stream, Writer
from coreml_serve.errors import RequestError
from coreml_serve.jobs import Begun, Call, Message, Text, Write, Written
from coreml_serve.worker import schemas
from mlprogram import InputError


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
    started, computed = time.perf_counter_ns(), model.computed_tokens
    stream = _begin(model, job, emit)
    piece: str | None = next(stream, "")
    prompted, computed = time.perf_counter_ns(), model.computed_tokens - computed
    while piece is not None:
        if piece and not job.must_call:
            emit(Text(piece))
        piece = next(stream, None)
    reply = stream.finish()
    calls = [Call(each.id, each.name, each.arguments) for each in getattr(reply, "tool_calls", ())]
    if job.must_call and reply.stop_reason == "end":
        calls = [Call(secrets.token_hex(5)[:9], **json.loads(reply.text))]
    elif job.must_call:
        emit(Text(reply.text))
    return Written(
        is_cut_short=reply.stop_reason in ("length", "context"),
        calls=calls,
        prompt_tokens=reply.prompt_tokens,
        cached_tokens=reply.prompt_tokens - computed,
        tokens=reply.tokens,
        prompt_ns=prompted - started,
        reply_ns=time.perf_counter_ns() - prompted,
    )


def _begin(model: Writer, job: Write, emit: Callable[[object], None]) -> Stream[Reply]:
    schema = schemas.closed(schemas.for_call(job.tools) if job.must_call else job.schema)
    if isinstance(job.prompt, str):
        stream = model.complete(job.prompt, schema=schema, **job.options)
        emit(Begun(0))
        return stream
    asked: dict[str, Any] = {"tools": job.tools} if job.tools else {}
    if job.thinking is not None:
        asked["thinking"] = job.thinking
    messages = job.prompt
    if (most := job.truncate_to) and not _fits(model, messages, asked, math.inf):
        messages = _newest(messages, lambda kept: _fits(model, kept, asked, most))
    if job.can_think:
        asked["on_thinking"] = lambda piece: emit(Text(thinking=piece))
    options = {**job.options, "stop": ()} if job.must_call else job.options  # a call is no answer
    stream = model.stream(messages, schema=schema, **asked, **options)
    emit(Begun(len(job.prompt) - len(messages)))
    return stream


def _fits(model: Writer, messages: Sequence[Message], asked: dict[str, Any], most: float) -> bool:
    try:
        return len(model.prompt_ids(messages, **asked)) <= most
    except ContextError:
        return False


def _newest(
    messages: Sequence[Message], fits: Callable[[Sequence[Message]], bool]
) -> Sequence[Message]:
    """The system message and the most whole exchanges that fit, or else the last one.

    Cutting before a user's turn keeps the roles in order, and each tool's result with its call.
    """
    system = [each for each in messages[:1] if each["role"] == "system"]
    cuts = [at for at, each in enumerate(messages) if each["role"] == "user" and at > len(system)]
    if not cuts:
        return messages
    first = bisect_left(
        cuts, True, hi=len(cuts) - 1, key=lambda at: fits([*system, *messages[at:]])
    )
    return [*system, *messages[cuts[first] :]]
