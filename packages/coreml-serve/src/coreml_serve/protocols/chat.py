"""The parts of a chat request that the protocols spell alike."""

import secrets
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from bundle_spec import FileError
from bundle_spec.strict_json import parse_json
from coreml_model_kit.runtime import with_one_system
from coreml_serve.core.catalog import Model
from coreml_serve.errors import RequestError
from coreml_serve.jobs import Message
from coreml_serve.protocols.bodies import (
    Body,
    Settings,
    String,
    Unsupported,
    Whole,
    only,
    require_unicode,
)
from coreml_serve.protocols.exchange import Exchange, Json

ANY_OBJECT = {"type": "object"}
TOOL_CHOICES = ("auto", "none", "required")
MOST_MESSAGES = 4096

_MOST_STOPS, _LONGEST_STOP = 64, 256
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text")


class _Part(Body):
    type: Annotated[str, only(*_TEXT_PARTS)]
    text: String


def in_parts(given: Any) -> Any:
    if isinstance(given, str):
        return [{"type": "text", "text": require_unicode(given)}]
    if not isinstance(given, list):
        raise ValueError("expected a string or a list of parts")
    return given


def text_of(parts: list[_Part]) -> str:
    return "\n".join(part.text for part in parts)


def in_a_list(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


def _an_object(given: Any) -> Any:
    """OpenAI has it as JSON text, which stays text so that a prompt keeps its spacing."""
    try:
        value = parse_json(given or "{}", "JSON") if isinstance(given, str) else given
    except FileError:
        value = None
    if not isinstance(value, dict):
        raise ValueError("expected a JSON object")
    return given or {}


def _plain_role(given: Any) -> Any:
    """Ollama takes a role in any case. `developer` is OpenAI's newer word for `system`."""
    role = given.lower() if isinstance(given, str) else given
    return "system" if role == "developer" else role


Parts = Annotated[list[_Part], Field(fail_fast=True), BeforeValidator(in_parts)]
Arguments = Annotated[Any, AfterValidator(_an_object)]
Role = Annotated[Literal["system", "user", "assistant", "tool"], BeforeValidator(_plain_role)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=_LONGEST_STOP)]],
    Field(max_length=_MOST_STOPS),
    BeforeValidator(in_a_list),
]


class _CalledFunction(Body):
    name: String
    arguments: Arguments = Field(default_factory=dict)


class _Call(Body):
    id: String = ""
    function: _CalledFunction


def tool_call(id: str, name: str, arguments: Any) -> Message:
    """In the form that templates take, which is that of OpenAI's chat completions."""
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"id": id, **call} if id else call


class FlatTool(Body):
    """A tool as the newer protocols have it, with no `function` around its fields."""

    type: str  # checked first, or web search would be refused for having no name
    name: String
    description: String | None = None
    parameters: Json | None = None
    strict: bool = False

    def for_template(self) -> Message:
        described = {"name": self.name, "description": self.description or ""}
        function = described | {"parameters": self.parameters or ANY_OBJECT}
        return {
            "type": "function",
            "function": function | ({"strict": True} if self.strict else {}),
        }


class _Message(Body):
    role: Role
    content: Parts = Field(default_factory=list)
    thinking: String = ""
    reasoning: String = ""
    reasoning_content: String = ""
    tool_name: String = ""
    name: String = ""
    tool_call_id: String = ""
    tool_calls: list[_Call] = Field(default_factory=list, fail_fast=True)
    images: Unsupported = None
    audio: Unsupported = None

    def for_template(self) -> Message:
        others = {
            "reasoning_content": self.thinking or self.reasoning or self.reasoning_content,
            "name": self.tool_name or self.name,
            "tool_call_id": self.tool_call_id,
            "tool_calls": [
                tool_call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls
            ],
        }
        message = {"role": self.role, "content": text_of(self.content)}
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
    messages: list[_Message] = Field(default_factory=list, max_length=MOST_MESSAGES, fail_fast=True)
    tools: list[Annotated[Any, AfterValidator(_check_tool)]] = Field(
        default_factory=list, fail_fast=True
    )

    def turns(self) -> list[Message]:
        if not (turns := with_one_system(each.for_template() for each in self.messages)):
            raise RequestError("expected at least one message.", "messages")
        return turns


class Sampling(Settings):
    seed: Whole | None = None
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: Whole | None = None
    min_p: float | None = Field(default=None, ge=0, le=1)
    repeat_penalty: float | None = Field(default=None, ge=0.01, le=100)
    repeat_last_n: Whole = -1
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    stop: Stops = Field(default_factory=list)

    @field_validator("repeat_penalty", mode="before")
    @classmethod
    def _zero_is_no_penalty(cls, given: Any) -> Any:
        """As in Ollama. LiteLLM sends 0 for no penalty."""
        return 1.0 if isinstance(given, int | float) and given <= 0 else given

    def for_job(self, defaults: Mapping[str, float], max_tokens: int | None) -> dict[str, Any]:
        """Without a seed, each reply differs."""
        options = {
            "seed": secrets.randbits(63) if self.seed is None else self.seed % 2**64,
            "max_tokens": max_tokens,
            "temperature": self.temperature,
            "top_p": None if self.top_p is None else max(self.top_p, 1e-9),
            "top_k": None if self.top_k is None else max(self.top_k, 0),
            "min_p": self.min_p,
            "repetition_penalty": self.repeat_penalty,
            "penalty_window": None if self.repeat_last_n < 0 else self.repeat_last_n,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "stop": [each for each in self.stop if each],
        }
        return {**defaults, **{name: value for name, value in options.items() if value is not None}}


def writer(exchange: Exchange, name: str) -> Model:
    model = exchange.service.catalog.find(name)
    model.require("completion")
    return model


def room_for_reply(model: Model, limit: int | None) -> int:
    """The tokens that a chat is cut to, if it must be. Nothing shifts the context in a reply."""
    context = model.description.context
    return context - min(limit or context, context // 4)


def tool_options(
    model: Model, tools: list[Message], choice: str = "auto", name: str | None = None
) -> dict[str, Any]:
    """For a `Write`. `choice` is one of `TOOL_CHOICES`, and `name` the only tool to offer."""
    offered = [
        each for each in tools if choice != "none" and name in (None, each["function"]["name"])
    ]
    if offered:
        model.require("tools", "tools")
    elif choice == "required":
        raise RequestError("it asks for a tool that is not in tools.", "tool_choice")
    return {"tools": offered, "must_call": choice == "required"}


def thinking_options(model: Model, is_on: bool | None, field: str) -> dict[str, Any]:
    """For a `Write`. None leaves it to the template."""
    if is_on:
        model.require("thinking", field)
    can_think = "thinking" in model.description.capabilities
    return {"can_think": can_think, "thinking": is_on if can_think else None}
