"""What a chat template can do, learnt by rendering small conversations with it.

Its text does not tell. One may name <think> only to tidy earlier turns, and another may list tools
whose calls nothing here can read.
"""

import re
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any

from coreml_model_kit.runtime.llm.messages import TOOL_CALL, thought_tags_of
from coreml_model_kit.runtime.llm.tool_calls import read_calls
from coreml_model_kit.runtime.llm.turns import Message
from mlprogram import InputError

Render = Callable[[list[Message], Mapping[str, Any]], str]

_NAME, _PLACE = "probe_tool", "Probe town"
_ARGUMENTS = {"count": 2, "place": _PLACE}
_PROPERTIES = {
    "count": {"type": "integer", "description": "How many."},
    "place": {"type": "string", "description": "Where."},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}
_FUNCTION = {"name": _NAME, "description": "Looks it up.", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_ID, _OTHER_ID = "probe0001", "probe0002"
_OPENER = re.compile(r"\s*(<[^<>\s]+>?|\[[A-Z_]+\]|\{)")


def _said(role: str, number: int = 1) -> Message:
    return {"role": role, "content": f"Probe {role} {number}"}


def _called(*ids: str) -> Message:
    function = {"name": _NAME, "arguments": _ARGUMENTS}
    calls = [{"id": id, "type": "function", "function": function} for id in ids]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _result(id: str) -> Message:
    return {"role": "tool", "content": f"Probe result {id}", "tool_call_id": id, "name": _NAME}


_SYSTEM, _USER, _ANSWER, _LATER_USER = (
    _said("system"),
    _said("user"),
    _said("assistant"),
    _said("user", 2),
)


class Traits:
    """Of one template, with tools on offer or without. `tokens` are the tokenizer's added ones.

    A template takes an order of turns if it neither refuses it nor leaves a turn out.
    """

    def __init__(self, render: Render, tokens: Collection[str], *, has_tools: bool) -> None:
        self._render, self._tokens = render, tokens
        self.thought_tags = thought_tags_of(tokens)
        self._options = {"tools": _TOOLS} if has_tools else {}

    @cached_property
    def can_think(self) -> bool:
        """Thinking changes the prompt or is always begun, and thoughts can be told from answers."""
        on, off = (self._text([_USER], enable_thinking=each) for each in (True, False))
        opening, closing = self.thought_tags
        has_tags = closing in self._tokens or opening in on + off
        return has_tags and (on != off or self.opens_thought)

    @cached_property
    def opens_thought(self) -> bool:
        """Whether the prompt for thinking ends inside a thought."""
        prompt = self._text([_USER], enable_thinking=True)
        return prompt.rstrip().endswith(self.thought_tags.opening)

    @cached_property
    def space_before_answer(self) -> str:
        """What it writes between the prompt and an answer, as Mistral writes a space."""
        turns = self._text([_USER, _ANSWER], add_generation_prompt=False)
        gap = turns.removeprefix(self._text([_USER])).partition(_ANSWER["content"])[0]
        return gap if gap.isspace() else ""

    @cached_property
    def written_call(self) -> str:
        """A tool call as it writes one. It is empty if the template drops or refuses calls."""
        plain, called = (
            self._text([_USER, turn], add_generation_prompt=False)
            for turn in (_ANSWER, _called(_ID))
        )
        pairs = enumerate(zip(plain, called, strict=False))
        start = next((at for at, (one, other) in pairs if one != other), 0)
        end_of_turn = plain.partition(_ANSWER["content"])[2]
        return called[start:].removesuffix(end_of_turn) if _PLACE in called else ""

    @cached_property
    def call_opener(self) -> str | None:
        """How the model begins a tool call. None unless it sees tools and its calls can be read."""
        prompt = self._text([_USER])
        if _NAME not in prompt or not self.takes_results:
            return None
        if not self.written_call:  # SmolLM3's only tells the model how to write one
            return TOOL_CALL if TOOL_CALL in prompt else None
        if not (found := _OPENER.match(self.written_call)):
            return None
        calls = read_calls(self.written_call, found[1], _TOOLS)
        return found[1] if [(c.name, c.arguments) for c in calls] == [(_NAME, _ARGUMENTS)] else None

    @cached_property
    def takes_system(self) -> bool:
        return self._takes(_SYSTEM, _USER)

    @cached_property
    def takes_later_system(self) -> bool:
        return self._takes(_SYSTEM, _USER, _ANSWER, _said("system", 2), _LATER_USER)

    @cached_property
    def takes_system_before_results(self) -> bool:
        """Mistral's writes the system message only if the user speaks last."""
        return self._takes(_SYSTEM, _USER, *self._tool_round(_ID))

    @cached_property
    def takes_greeting(self) -> bool:
        """Whether the assistant may speak first. With tools, Llama's takes it for the user."""
        as_user = self._text([_ANSWER | {"role": "user"}, _USER])
        return self._takes(_ANSWER, _USER) and self._text([_ANSWER, _USER]) != as_user

    @cached_property
    def takes_repeated_roles(self) -> bool:
        return self._takes(_USER, _LATER_USER, _ANSWER, _said("assistant", 2), _said("user", 3))

    @cached_property
    def takes_results(self) -> bool:
        return self._takes(_USER, *self._tool_round(_ID))

    @cached_property
    def takes_user_after_results(self) -> bool:
        return self._takes(_USER, *self._tool_round(_ID), _LATER_USER)

    @cached_property
    def takes_parallel_calls(self) -> bool:
        return self._takes(_USER, *self._tool_round(_ID, _OTHER_ID))

    @cached_property
    def takes_any_id(self) -> bool:
        return self._takes(_USER, *self._tool_round("call_with_a_longer_id"))

    def _tool_round(self, *ids: str) -> list[Message]:
        return [_called(*ids) if self.written_call else _ANSWER, *map(_result, ids)]

    def _takes(self, *messages: Message) -> bool:
        prompt = self._text(list(messages))
        return all(message["content"] in prompt for message in messages)

    def _text(self, messages: list[Message], **options: bool) -> str:
        """Empty if the template refuses."""
        try:
            return self._render(messages, self._options | options)
        except InputError:
            return ""
