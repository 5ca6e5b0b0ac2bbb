"""Messages as a template wants them, and the thoughts and tool calls in a reply."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from coreml_model_kit.runtime.llm.generate import Reply, before_any_start
from mlprogram import InputError

THINK, END_THINK = "<think>", "</think>"
TOOL_CALL, MISTRAL_CALLS, MISTRAL_ARGUMENTS = "<tool_call>", "[TOOL_CALLS]", "[ARGS]"
TAGS = (THINK, END_THINK, TOOL_CALL, "</tool_call>", MISTRAL_CALLS, MISTRAL_ARGUMENTS)

_ROLES = ("system", "user", "assistant", "tool")
_BETWEEN_CALLS = re.compile(r"(?:\s|;|</?tool_call>|\[TOOL_CALLS\])*(?:([\w.-]+)\[ARGS\])?")


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """`id` has the nine characters that Mistral's templates insist on."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class ChatReply(Reply):
    """`text` is the answer, without the `thinking` before it and the `tool_calls` after it."""

    thinking: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    @property
    def message(self) -> dict[str, Any]:
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in self.tool_calls
        ]
        extras = {"reasoning_content": self.thinking, "tool_calls": calls}
        return super().message | {k: v for k, v in extras.items() if v}


def for_template(messages: Sequence[Mapping[str, Any]], source: str) -> list[dict[str, Any]]:
    """Checked, and without null fields. OpenAI's text parts and JSON arguments are taken too."""
    result = []
    for number, given in enumerate(messages, 1):
        try:
            message = {key: value for key, value in given.items() if value not in (None, [])}
            is_reply = message["role"] == "assistant"  # which may be only a call
            content = message.get("content", "") if is_reply else message["content"]
            text = content if isinstance(content, str) else "".join(p["text"] for p in content)
            calls = [_with_arguments(call) for call in message.pop("tool_calls", ())]
            if message["role"] not in _ROLES:
                raise ValueError(message["role"])
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"Message {number}: expected a role of {', '.join(_ROLES)}, text as its content, "
                f"and a function with a name and arguments in each tool call ({error})."
            ) from error
        if calls and "tool_calls" in source:
            message["tool_calls"] = calls
        elif calls:  # SmolLM3's template would drop them
            written = (json.dumps(call["function"], ensure_ascii=False) for call in calls)
            text = "\n".join([text, *(f"<tool_call>\n{w}\n</tool_call>" for w in written)]).lstrip()
        result.append(message | {"content": text})
    return result


def _with_arguments(call: Mapping[str, Any]) -> dict[str, Any]:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    return {**call, "function": {"name": name, "arguments": arguments}}


def split_reply(
    raw: str, opener: str | None, *, is_whole: bool
) -> tuple[str, str, tuple[ToolCall, ...]]:
    """The thoughts, the answer and the calls. Until `raw` is whole, each only ever grows.

    Calls begin with `opener`. If that is "{", as for Llama, they are the whole answer.
    """
    thinking = ""
    while (start := raw.lstrip()).startswith(THINK):  # SmolLM3 may write a second, empty block
        thought, end, raw = start.removeprefix(THINK).partition(END_THINK)
        if not end and not is_whole:
            thought = thought[: before_any_start(thought, [END_THINK])]
        thinking, raw = f"{thinking}\n{thought.strip()}".strip(), raw.lstrip()
    if not is_whole and THINK.startswith(start):
        return thinking, "", ()
    if opener is None:
        return thinking, raw, ()
    at = raw.find(opener)
    if at < 0 or (opener == "{" and raw[:at].strip()):
        return thinking, raw if is_whole else raw[: before_any_start(raw, [opener])].rstrip(), ()
    calls = _parse_calls(raw[at:]) if is_whole else ()
    # What cannot be read as calls is the model's text, and is not lost.
    return thinking, raw if is_whole and not calls else raw[:at].rstrip(), calls


def _parse_calls(text: str) -> tuple[ToolCall, ...]:
    found, at = list[Any](), 0
    try:
        while (gap := _BETWEEN_CALLS.match(text, at)) and (gap.end() < len(text) or gap[1]):
            value, at = json.JSONDecoder().raw_decode(text, gap.end())
            named = [{"name": gap[1], "arguments": value}] if gap[1] else None
            found += named or (value if isinstance(value, list) else [value])
        pairs = [
            (c["name"], c["parameters"] if "parameters" in c else c["arguments"]) for c in found
        ]
    except (ValueError, LookupError, TypeError, RecursionError):
        return ()
    if not all(isinstance(name, str) and isinstance(given, dict) for name, given in pairs):
        return ()
    ids = (hashlib.sha256(f"{n} {text}".encode()).hexdigest()[:9] for n in range(len(pairs)))
    return tuple(ToolCall(id=i, name=n, arguments=a) for i, (n, a) in zip(ids, pairs, strict=True))
