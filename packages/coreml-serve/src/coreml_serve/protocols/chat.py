"""The parts of a chat request that Ollama and OpenAI spell alike."""

import secrets
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, field_validator

from bundle_spec import FileError
from bundle_spec.strict_json import parse_json
from coreml_serve.core.catalog import Model
from coreml_serve.core.pool import Turn
from coreml_serve.errors import RequestError
from coreml_serve.jobs import Message, Text
from coreml_serve.protocols.bodies import (
    Body,
    String,
    Unsupported,
    UnsupportedValueError,
    Whole,
    require_unicode,
)

ANY_OBJECT = {"type": "object"}

_MOST_MESSAGES = 4096
_MOST_STOPS, _LONGEST_STOP = 64, 256


class _Part(Body):
    type: str
    text: String

    @field_validator("type")
    @classmethod
    def _only_text(cls, kind: str) -> str:
        if kind != "text":
            raise UnsupportedValueError("these models take only text.")
        return kind


class _CalledFunction(Body):
    name: String
    arguments: Any = Field(default_factory=dict)

    @field_validator("arguments")
    @classmethod
    def _an_object(cls, given: Any) -> Any:
        """OpenAI has it as JSON text, which stays text so that a prompt keeps its spacing."""
        try:
            value = parse_json(given or "{}", "JSON") if isinstance(given, str) else given
        except FileError:
            value = None
        if not isinstance(value, dict):
            raise ValueError("expected a JSON object")
        return given or {}


class _Call(Body):
    id: String = ""
    function: _CalledFunction

    def for_template(self) -> Message:
        call = {"type": "function", "function": dict(self.function)}
        return {"id": self.id, **call} if self.id else call


class _Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[_Part] = Field(default_factory=list, fail_fast=True)
    thinking: String = ""
    reasoning: String = ""
    reasoning_content: String = ""
    tool_name: String = ""
    name: String = ""
    tool_call_id: String = ""
    tool_calls: list[_Call] = Field(default_factory=list, fail_fast=True)
    images: Unsupported = None
    audio: Unsupported = None

    @field_validator("content", mode="before")
    @classmethod
    def _in_parts(cls, given: Any) -> Any:
        if isinstance(given, str):
            return [{"type": "text", "text": require_unicode(given)}]
        if not isinstance(given, list):
            raise ValueError("expected a string or a list of parts")
        return given

    def for_template(self) -> Message:
        others = {
            "reasoning_content": self.thinking or self.reasoning or self.reasoning_content,
            "name": self.tool_name or self.name,
            "tool_call_id": self.tool_call_id,
            "tool_calls": [call.for_template() for call in self.tool_calls],
        }
        role = "system" if self.role == "developer" else self.role
        message = {"role": role, "content": "\n".join(part.text for part in self.content)}
        return message | {key: value for key, value in others.items() if value}


class _Function(Body):
    name: String
    parameters: dict[str, Any] | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: _Function


def _check_tool(given: Any) -> Any:
    """A template prints a tool as it was sent, so it is checked and not rebuilt."""
    Tool.model_validate(given)
    return given


class Conversation(Body):
    messages: list[_Message] = Field(
        default_factory=list, max_length=_MOST_MESSAGES, fail_fast=True
    )
    tools: list[Annotated[Any, AfterValidator(_check_tool)]] = Field(
        default_factory=list, fail_fast=True
    )

    def turns(self) -> list[Message]:
        if not (turns := with_one_system(each.for_template() for each in self.messages)):
            raise RequestError("expected at least one message.", "messages")
        return turns

    def tools_for(self, model: Model) -> list[Message]:
        if self.tools:
            model.require("tools", "tools")
        return self.tools


class Sampling(Body):
    seed: Whole | None = None
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: Whole | None = None
    repeat_penalty: float | None = Field(default=None, ge=0.01, le=100)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    stop: list[Annotated[str, Field(max_length=_LONGEST_STOP)]] = Field(
        default_factory=list, max_length=_MOST_STOPS
    )

    @field_validator("stop", mode="before")
    @classmethod
    def _in_a_list(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    def for_job(self, defaults: Mapping[str, float], max_tokens: int | None) -> dict[str, Any]:
        """Without a seed, each reply differs."""
        options = {
            "seed": secrets.randbits(63) if self.seed is None else self.seed % 2**64,
            "max_tokens": max_tokens,
            "temperature": self.temperature,
            "top_p": None if self.top_p is None else max(self.top_p, 1e-9),
            "top_k": None if self.top_k is None else max(self.top_k, 0),
            "repetition_penalty": self.repeat_penalty,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "stop": [each for each in self.stop if each],
        }
        return {**defaults, **{name: value for name, value in options.items() if value is not None}}


def with_one_system(messages: Iterable[Message]) -> list[Message]:
    """All system messages, joined, come first. Templates drop or refuse one in another place."""
    given = list(messages)
    system = "\n\n".join(m["content"] for m in given if m["role"] == "system" and m["content"])
    first = [{"role": "system", "content": system}] if system else []
    return first + [message for message in given if message["role"] != "system"]


def thinking_options(model: Model, is_on: bool | None, field: str) -> dict[str, Any]:
    """For a `Write`. None leaves it to the template."""
    if is_on:
        model.require("thinking", field)
    can_think = "thinking" in model.description.capabilities
    return {"can_think": can_think, "thinking": is_on if can_think else None}


async def whole_text(turn: Turn) -> Text:
    pieces: list[Text] = [piece async for piece in turn]
    return Text("".join(p.answer for p in pieces), "".join(p.thinking for p in pieces))
