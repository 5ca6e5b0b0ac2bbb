"""Anthropic's messages."""

import secrets
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from starlette.responses import Response

from coreml_model_kit.runtime import with_one_system
from coreml_serve.core.pool import Turn
from coreml_serve.errors import RequestError
from coreml_serve.jobs import Call, Message, Text, Write, Written
from coreml_serve.protocols import chat, openai, replies
from coreml_serve.protocols.bodies import Body, String, Whole, only
from coreml_serve.protocols.exchange import (
    NAMED_EVENTS,
    Exchange,
    Json,
    json_response,
    route,
    streamed,
)

PATH = "/v1/messages"

_BLOCKS = ("text", "thinking", "redacted_thinking", "tool_use", "tool_result")
_ERROR_TYPES = {413: "request_too_large", 503: "overloaded_error"}


class _Block(Body):
    """Any kind of content. Each has only some of these fields."""

    type: Annotated[str, only(*_BLOCKS)]
    text: String = ""
    thinking: String = ""
    id: String = ""
    name: String = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: String = ""
    content: chat.Parts = Field(default_factory=list)


class _Message(Body):
    role: chat.Role
    content: Annotated[list[_Block], Field(fail_fast=True), BeforeValidator(chat.in_parts)]

    def for_template(self) -> Iterator[Message]:
        """Each tool's result is a turn of its own, before what the user says."""

        def blocks(kind: str) -> list[_Block]:
            return [block for block in self.content if block.type == kind]

        for result in blocks("tool_result"):
            text = chat.text_of(result.content)
            yield {"role": "tool", "content": text, "tool_call_id": result.tool_use_id}
        others = {
            "reasoning_content": "\n".join(block.thinking for block in blocks("thinking")),
            "tool_calls": [chat.tool_call(b.id, b.name, b.input) for b in blocks("tool_use")],
        }
        text = "\n".join(block.text for block in blocks("text"))
        if text or not blocks("tool_result"):
            yield {"role": self.role, "content": text} | {k: v for k, v in others.items() if v}


class _Tool(chat.FlatTool):
    type: Annotated[str, only("custom")] = "custom"
    parameters: Json | None = Field(default=None, alias="input_schema")


class _ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: String = ""


class _Thinking(Body):
    type: String = "disabled"


class _Format(Body):
    type: Literal["json_schema"] = "json_schema"
    given: Json = Field(alias="schema")


class _OutputConfig(Body):
    format: _Format | None = None


class _Request(chat.Sampling):
    model: String
    messages: list[_Message] = Field(max_length=chat.MOST_MESSAGES, fail_fast=True)
    system: chat.Parts = Field(default_factory=list)
    max_tokens: Whole | None = Field(default=None, ge=1)
    stop: chat.Stops = Field(default_factory=list, alias="stop_sequences")
    tools: list[_Tool] = Field(default_factory=list, fail_fast=True)
    tool_choice: _ToolChoice = Field(default_factory=_ToolChoice)
    thinking: _Thinking = Field(default_factory=_Thinking)
    output_config: _OutputConfig = Field(default_factory=_OutputConfig)
    output_format: _Format | None = None  # its name while it was a beta
    stream: bool = False

    def turns(self) -> list[Message]:
        system = {"role": "system", "content": chat.text_of(self.system)}
        return with_one_system(
            [system, *(t for each in self.messages for t in each.for_template())]
        )


def error_body(error: RequestError) -> Json:
    kind = _ERROR_TYPES.get(error.status) or openai.error_type(error)
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


async def _messages(exchange: Exchange) -> Response:
    request = exchange.read(_Request)
    model, choice = chat.writer(exchange, request.model), request.tool_choice
    form = request.output_config.format or request.output_format
    tools = [tool.for_template() for tool in request.tools]
    word = "required" if choice.type in ("any", "tool") else choice.type
    # Claude Code asks every model to think, so one that cannot just answers, as in Ollama.
    thinks = request.thinking.type != "disabled" and "thinking" in model.description.capabilities
    job = Write(
        prompt=request.turns(),
        options=request.for_job(openai.sampling_of(model), request.max_tokens),
        schema=form.given if form else None,
        schema_field="output_config.format",
        **chat.tool_options(model, tools, word, choice.name if choice.type == "tool" else None),
        **chat.thinking_options(model, thinks, "thinking"),
    )
    turn, headers = await replies.begin(exchange, model, job)
    id = f"msg_{secrets.token_hex(12)}"
    heading = {"id": id, "type": "message", "role": "assistant", "model": request.model}
    if request.stream:
        return streamed(_events(heading, turn), error_body, NAMED_EVENTS, headers)
    content = _content(await replies.whole_text(turn), turn.result)
    ending = _ending(turn.result) | {"usage": _usage(turn.result)}
    return json_response(heading | {"content": content} | ending, headers=headers)


def _content(text: Text, written: Written) -> list[Json]:
    blocks = [_block(text.thinking, is_thinking=True)] if text.thinking else []
    if text.answer or not written.calls:
        blocks.append(_block(text.answer, is_thinking=False))
    return blocks + list(map(_tool_use, written.calls))


def _block(text: str, *, is_thinking: bool) -> Json:
    if is_thinking:  # clients hand a thought back only if it has a signature
        return {"type": "thinking", "thinking": text, "signature": "unsigned"}
    return {"type": "text", "text": text}


def _tool_use(call: Call) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}


async def _events(heading: Json, turn: Turn) -> AsyncIterator[Json]:
    def of_block(stage: str, **fields: Json) -> Json:
        return {"type": f"content_block_{stage}", "index": index, **fields}

    usage = {"input_tokens": 0, "output_tokens": 0}  # the last delta has both
    empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
    yield {"type": "message_start", "message": heading | empty}
    index = 0
    async for step in replies.blocks(turn):
        block = _block(step.text, is_thinking=step.is_thinking)
        if step.stage == "start":
            yield of_block("start", content_block=block)
        elif step.stage == "piece":
            yield of_block(
                "delta", delta={"type": f"{block['type']}_delta", block["type"]: step.text}
            )
        else:
            if step.is_thinking:
                signature = {"type": "signature_delta", "signature": block["signature"]}
                yield of_block("delta", delta=signature)
            yield of_block("stop")
            index += 1
    for call in turn.result.calls:
        yield of_block("start", content_block=_tool_use(call) | {"input": {}})
        yield of_block(
            "delta", delta={"type": "input_json_delta", "partial_json": call.arguments_json}
        )
        yield of_block("stop")
        index += 1
    yield {"type": "message_delta", "delta": _ending(turn.result), "usage": _usage(turn.result)}
    yield {"type": "message_stop"}


def _ending(written: Written) -> Json:
    if written.is_cut_short:
        reason = "max_tokens"
    elif written.calls:
        reason = "tool_use"
    else:
        reason = "stop_sequence" if written.stop_string else "end_turn"
    return {"stop_reason": reason, "stop_sequence": written.stop_string or None}


def _usage(written: Written) -> dict[str, Any]:
    """Anthropic counts the cached tokens beside the input's, and not among them."""
    return {
        "input_tokens": written.prompt_tokens - written.cached_tokens,
        "cache_read_input_tokens": written.cached_tokens,
        "output_tokens": written.tokens,
    }


ROUTES = [route(PATH, _messages, "POST")]
