"""The parts of a chat request that Ollama and OpenAI spell alike."""

import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from coreml_serve.core.catalog import Model
from coreml_serve.core.pool import Turn
from coreml_serve.errors import RequestError, unsupported
from coreml_serve.jobs import Message, Text
from coreml_serve.protocols.fields import Fields, expected

ANY_OBJECT = {"type": "object"}

_ROLES = ("system", "developer", "user", "assistant", "tool")
_MOST_MESSAGES = 4096
_MOST_STOPS, _LONGEST_STOP = 64, 256


def read_messages(fields: Fields) -> list[Message]:
    if (count := len(fields.get("messages", list) or ())) > _MOST_MESSAGES:
        raise expected(f"at most {_MOST_MESSAGES} messages", count, fields.name("messages"))
    return with_one_system(map(_message, fields.children("messages")))


def with_one_system(messages: Iterable[Message]) -> list[Message]:
    """All system messages, joined, come first. Templates drop or refuse one in another place."""
    given = list(messages)
    system = "\n\n".join(m["content"] for m in given if m["role"] == "system" and m["content"])
    first = [{"role": "system", "content": system}] if system else []
    return first + [message for message in given if message["role"] != "system"]


def _message(fields: Fields) -> Message:
    fields.refuse("images", "audio")
    role = fields.choice("role", _ROLES)
    others = {
        "reasoning_content": _first(fields, "thinking", "reasoning", "reasoning_content"),
        "name": _first(fields, "tool_name", "name"),
        "tool_call_id": fields.get("tool_call_id", str),
        "tool_calls": [_call(call) for call in fields.children("tool_calls")],
    }
    message = {"role": "system" if role == "developer" else role, "content": _content(fields)}
    return message | {key: value for key, value in others.items() if value}


def _first(fields: Fields, *keys: str) -> str | None:
    return next(filter(None, (fields.get(key, str) for key in keys)), None)


def _content(fields: Fields) -> str:
    if not isinstance(fields.values.get("content"), list):
        return fields.get("content", str) or ""
    texts = []
    for part in fields.children("content"):
        if part.need("type", str) != "text":
            raise unsupported(part.name("type"), "these models take only text.")
        texts.append(part.need("text", str))
    return "\n".join(texts)


def _call(fields: Fields) -> Message:
    function = fields.child("function")
    if isinstance(text := function.values.get("arguments"), str):
        Fields.parse(text or "{}", function.name("arguments"))
        arguments: Any = text or {}
    else:
        arguments = function.get("arguments", dict) or {}
    call = {"name": function.need("name", str), "arguments": arguments}
    id = fields.get("id", str)
    return ({"id": id} if id else {}) | {"type": "function", "function": call}


def read_tools(fields: Fields, model: Model) -> list[Message]:
    for tool in fields.children("tools"):
        model.require("tools", "tools")
        tool.choice("type", ("function",), "function")
        tool.child("function").need("name", str)
        tool.child("function").get("parameters", dict)
    return fields.get("tools", list) or []


def thinking_options(model: Model, is_on: bool | None, field: str) -> dict[str, Any]:
    """For a `Write`. None leaves it to the template."""
    if is_on:
        model.require("thinking", field)
    can_think = "thinking" in model.description.capabilities
    return {"can_think": can_think, "thinking": is_on if can_think else None}


def read_sampling(
    fields: Fields, defaults: Mapping[str, float], *, seed: int | None, max_tokens: int | None
) -> dict[str, Any]:
    """Without a seed, each reply differs."""
    top_p, top_k = fields.number("top_p", 0, 1), fields.whole("top_k")
    options = {
        "seed": secrets.randbits(63) if seed is None else seed % 2**64,
        "max_tokens": max_tokens,
        "temperature": fields.number("temperature", 0, 100),
        "top_p": top_p if top_p is None else max(top_p, 1e-9),
        "top_k": top_k and max(top_k, 0),
        "repetition_penalty": fields.number("repeat_penalty", 0.01, 100),
        "presence_penalty": fields.number("presence_penalty", -2, 2),
        "frequency_penalty": fields.number("frequency_penalty", -2, 2),
        "stop": _stops(fields),
    }
    return {**defaults, **{name: value for name, value in options.items() if value is not None}}


def _stops(fields: Fields) -> list[str]:
    given = fields.values.get("stop", [])
    stops = given if isinstance(given, list) else [given]
    if len(stops) > _MOST_STOPS or not all(
        isinstance(stop, str) and len(stop) <= _LONGEST_STOP for stop in stops
    ):
        what = f"up to {_MOST_STOPS} strings of at most {_LONGEST_STOP} characters"
        raise expected(what, given, fields.name("stop"))
    return list(filter(None, stops))


def require_messages(messages: list[Message]) -> list[Message]:
    if not messages:
        raise RequestError("expected at least one message.", "messages")
    return messages


async def whole_text(turn: Turn) -> Text:
    pieces: list[Text] = [piece async for piece in turn]
    return Text("".join(p.answer for p in pieces), "".join(p.thinking for p in pieces))
