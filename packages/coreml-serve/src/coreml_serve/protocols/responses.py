"""OpenAI's responses. Nothing is stored, so each request brings its whole conversation."""

import base64
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator
from starlette.responses import Response

from coreml_model_kit.runtime import with_one_system
from coreml_serve.core.pool import Turn
from coreml_serve.errors import RequestError, unsupported
from coreml_serve.jobs import Call, Message, Write, Written
from coreml_serve.protocols import chat, openai, replies
from coreml_serve.protocols.bodies import Body, String, Unsupported, Whole, only, refuse
from coreml_serve.protocols.exchange import (
    NAMED_EVENTS,
    Exchange,
    Json,
    json_response,
    route,
    streamed,
)

_STORES_NOTHING = "this server stores nothing. Send the whole conversation, as with store: false."
_WITH_TEXT = "msg_text_"
_ITEMS = ("message", "reasoning", "function_call", "function_call_output", "item_reference")


class _Item(Body):
    """Any kind of input. Each has only some of these fields."""

    type: Annotated[str, only(*_ITEMS)] = "message"
    id: String = ""
    role: chat.Role = "user"
    content: chat.Parts = Field(default_factory=list)
    summary: chat.Parts = Field(default_factory=list)
    call_id: String = ""
    name: String = ""
    arguments: chat.Arguments = Field(default_factory=dict)
    output: chat.Parts = Field(default_factory=list)

    def for_template(self) -> Message | None:
        """None for a reference to what this server cannot know."""
        match self.type:
            case "reasoning":
                thoughts = chat.text_of(self.content or self.summary)
                return {"role": "assistant", "content": "", "reasoning_content": thoughts}
            case "function_call":
                call = chat.tool_call(self.call_id, self.name, self.arguments)
                return {"role": "assistant", "content": "", "tool_calls": [call]}
            case "function_call_output":
                result = chat.text_of(self.output)
                return {"role": "tool", "content": result, "tool_call_id": self.call_id}
            case "item_reference":
                text = _text_in(self.id)
                return None if text is None else {"role": "assistant", "content": text}
        return {"role": self.role, "content": chat.text_of(self.content)}


class _Tool(chat.FlatTool):
    type: Annotated[str, only("function")] = "function"


class _Format(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    given: Json | None = Field(default=None, alias="schema")
    strict: bool = False

    def for_job(self) -> Json | None:
        if self.type == "json_schema" and self.given is None:
            raise RequestError("expected a value, found nothing.", "text.format.schema")
        return {"text": None, "json_object": chat.ANY_OBJECT, "json_schema": self.given}[self.type]


class _Text(Body):
    format: _Format = Field(default_factory=_Format)


class _Request(chat.Sampling):
    model: String
    input: list[_Item] = Field(max_length=chat.MOST_MESSAGES, fail_fast=True)
    instructions: String | None = None
    tools: list[_Tool] = Field(default_factory=list, fail_fast=True)
    tool_choice: Any = "auto"
    text: _Text = Field(default_factory=_Text)
    reasoning: openai.Reasoning = Field(default_factory=openai.Reasoning)
    max_output_tokens: Whole | None = Field(default=None, ge=1)
    truncation: Literal["auto", "disabled"] = "disabled"
    stream: bool = False
    store: bool = False
    previous_response_id: Annotated[Any, refuse(_STORES_NOTHING)] = None
    conversation: Annotated[Any, refuse(_STORES_NOTHING)] = None
    prompt: Unsupported = None
    background: Unsupported = None
    top_logprobs: Unsupported = None

    @field_validator("input", mode="before")
    @classmethod
    def _in_items(cls, given: Any) -> Any:
        return [{"content": given}] if isinstance(given, str) else given

    @field_validator("tool_choice")
    @classmethod
    def _a_word_or_a_tool(cls, given: Any) -> Any:
        if isinstance(given, dict):
            _Tool.model_validate(given)
        elif given not in chat.TOOL_CHOICES:
            raise ValueError("expected auto, none, required or a function")
        return given

    def turns(self) -> tuple[list[Message], int]:
        """With the number of references that were left out.

        A streamed item's id is sent before its text, and cannot hold it. A conversation can do
        without such a thought, or the words before a call. Without an answer, it would be wrong.
        """
        turns: list[Message] = [{"role": "system", "content": self.instructions or ""}]
        dropped = 0
        for index, item in enumerate(self.input):
            if (turn := item.for_template()) is not None:
                _add(turns, turn)
            elif not item.id.startswith("rs_"):
                if [each.type for each in self.input[index + 1 : index + 2]] != ["function_call"]:
                    raise unsupported(f"input[{index}]", _STORES_NOTHING)
                dropped += 1
        return with_one_system(turns), dropped


def _add(turns: list[Message], turn: Message) -> None:
    """The thoughts, the words and the calls of one turn come as separate items."""
    last = turns[-1]
    if not last["role"] == turn["role"] == "assistant" or (last["content"] and turn["content"]):
        turns.append(turn)
        return
    last["content"] += turn["content"]
    if thoughts := turn.get("reasoning_content"):
        last["reasoning_content"] = thoughts
    for call in turn.get("tool_calls", ()):
        last.setdefault("tool_calls", []).append(call)


def _id_with(text: str) -> str:
    """The `ai` package sends back only a message's id, so that holds the text."""
    packed = base64.urlsafe_b64encode(text.encode(errors="replace")).decode()
    return f"{_WITH_TEXT}{secrets.token_hex(4)}_{packed}"


def _text_in(id: str) -> str | None:
    if id.startswith(_WITH_TEXT):
        with suppress(ValueError):
            return base64.urlsafe_b64decode(id.removeprefix(_WITH_TEXT).partition("_")[2]).decode()
    return None


class _Answer:
    """A response, and the events that build it up."""

    def __init__(self, request: _Request) -> None:
        self._numbers, self._output = count(), list[Json]()
        self._fixed = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "parallel_tool_calls": True,
            "store": False,
            "error": None,
            "incomplete_details": None,
        } | request.model_dump(
            include={
                "model",
                "instructions",
                "tools",
                "tool_choice",
                "max_output_tokens",
                "truncation",
            }
        )

    async def events(self, turn: Turn) -> AsyncIterator[Json]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._response("in_progress"))
        async for step in replies.blocks(turn):
            for event in self._thinking(step) if step.is_thinking else self._message(step):
                yield event
        written: Written = turn.result
        for call in written.calls:
            for event in self._call(call):
                yield event
        status = "incomplete" if written.is_cut_short else "completed"
        details = {"reason": "max_output_tokens"} if written.is_cut_short else None
        response = self._response(status, incomplete_details=details, usage=_usage(written))
        yield self._event(status, response=response)

    def failure(self, error: RequestError) -> Json:
        """OpenAI's client raises at the key `error`, and others read the fields beside it."""
        body = openai.error_body(error)
        return body["error"] | body | {"type": "error", "sequence_number": next(self._numbers)}

    def _thinking(self, step: replies.BlockStep) -> Iterator[Json]:
        part = {"type": "summary_text", "text": step.text}
        if step.stage == "start":
            yield self._add({"id": _new_id("rs"), "type": "reasoning", "summary": []})
            yield self._of_item("reasoning_summary_part.added", summary_index=0, part=part)
        elif step.stage == "piece":
            yield self._of_item("reasoning_summary_text.delta", summary_index=0, delta=step.text)
        else:
            yield self._of_item("reasoning_summary_text.done", summary_index=0, text=step.text)
            yield self._of_item("reasoning_summary_part.done", summary_index=0, part=part)
            yield self._finish(summary=[part])

    def _message(self, step: replies.BlockStep) -> Iterator[Json]:
        part = {"type": "output_text", "text": step.text, "annotations": [], "logprobs": []}
        if step.stage == "start":
            yield self._add(
                {"id": _new_id("msg"), "type": "message", "role": "assistant", "content": []}
            )
            yield self._of_item("content_part.added", content_index=0, part=part)
        elif step.stage == "piece":
            yield self._of_item("output_text.delta", content_index=0, delta=step.text, logprobs=[])
        else:
            yield self._of_item("output_text.done", content_index=0, text=step.text, logprobs=[])
            yield self._of_item("content_part.done", content_index=0, part=part)
            yield self._finish(content=[part])

    def _call(self, call: Call) -> Iterator[Json]:
        item = {"id": _new_id("fc"), "type": "function_call", "call_id": call.id, "name": call.name}
        arguments = call.arguments_json
        yield self._add(item | {"arguments": ""})
        yield self._of_item("function_call_arguments.delta", delta=arguments)
        yield self._of_item("function_call_arguments.done", name=call.name, arguments=arguments)
        yield self._finish(arguments=arguments)

    def _add(self, item: Json) -> Json:
        self._output.append(item := item | {"status": "in_progress"})
        return self._event("output_item.added", output_index=len(self._output) - 1, item=item)

    def _finish(self, **fields: Any) -> Json:
        self._output[-1] = item = self._output[-1] | fields | {"status": "completed"}
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _of_item(self, kind: str, **fields: Any) -> Json:
        place = {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}
        return self._event(kind, **place, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str, **fields: Any) -> Json:
        return (
            self._fixed | {"status": status, "output": list(self._output), "usage": None} | fields
        )


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def _usage(written: Written) -> Json:
    return {
        "input_tokens": written.prompt_tokens,
        "input_tokens_details": {"cached_tokens": written.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": written.tokens,
        "output_tokens_details": {"reasoning_tokens": written.thinking_tokens},
        "total_tokens": written.prompt_tokens + written.tokens,
    }


async def _respond(exchange: Exchange) -> Response:
    request = exchange.read(_Request)
    model, form = chat.writer(exchange, request.model), request.text.format
    (turns, dropped), choice, limit = (
        request.turns(),
        request.tool_choice,
        request.max_output_tokens,
    )
    tools = [tool.for_template() for tool in request.tools]
    word, name = ("required", choice["name"]) if isinstance(choice, dict) else (choice, None)
    job = Write(
        prompt=turns,
        options=request.for_job(openai.sampling_of(model), limit),
        schema=form.for_job(),
        is_strict=form.strict,
        truncate_to=chat.room_for_reply(model, limit) if request.truncation == "auto" else None,
        prompt_field="input",
        schema_field="text.format",
        **chat.tool_options(model, tools, word, name),
        **chat.thinking_options(model, request.reasoning.is_on, "reasoning"),
    )
    turn, headers = await replies.begin(exchange, model, job, dropped=dropped)
    answer = _Answer(request)
    if request.stream:
        return streamed(answer.events(turn), answer.failure, NAMED_EVENTS, headers)
    response = [event async for event in answer.events(turn)][-1]["response"]
    for item in response["output"]:
        if item["type"] == "message":
            item["id"] = _id_with(item["content"][0]["text"])
    return json_response(response, headers=headers)


ROUTES = [route("/v1/responses", _respond, "POST")]
