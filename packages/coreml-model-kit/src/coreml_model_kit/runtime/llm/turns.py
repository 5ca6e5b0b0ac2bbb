"""A conversation as clients send it, put into the form and order that a template takes.

What the template takes as it is stays as it is, so that the prompt is transformers' own.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count, groupby
from typing import TYPE_CHECKING, Any

from mlprogram import InputError

if TYPE_CHECKING:  # the server's own process imports this module, and loads no tokenizer
    from coreml_model_kit.runtime.llm.traits import Traits

Message = dict[str, Any]
Messages = str | Sequence[Mapping[str, Any]]

NEW_TURN: Message = {"role": "assistant", "content": ""}
"""Put last, it ends the assistant's turn before it, which would otherwise be continued."""

_ROLES = ("system", "user", "assistant", "tool")
_PLAIN_ID = re.compile(r"[A-Za-z0-9]{9}")


def read_turns(messages: Messages) -> tuple[list[Message], str]:
    """The finished turns, and what the assistant has begun of the next: a last message of its own.

    They are checked, and have no null fields. OpenAI's text parts and JSON arguments are taken too.
    """
    given = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    turns = [_checked(message, number) for number, message in enumerate(given, 1)]
    if not turns or (turns[-1]["role"] == "user" and not turns[-1]["content"].strip()):
        raise InputError("The message is empty.")
    is_begun = turns[-1]["role"] == "assistant" and "tool_calls" not in turns[-1]
    return (turns[:-1], turns[-1]["content"]) if is_begun else (turns, "")


def _checked(given: Mapping[str, Any], number: int) -> Message:
    try:
        message = {key: value for key, value in given.items() if value not in (None, [])}
        is_reply = message["role"] == "assistant"  # which may be only a call
        content = message.get("content", "") if is_reply else message["content"]
        text = content if isinstance(content, str) else "".join(part["text"] for part in content)
        if "tool_calls" in message:
            message["tool_calls"] = list(map(_with_arguments, message["tool_calls"]))
        if message["role"] not in _ROLES:
            raise ValueError(message["role"])
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"Message {number}: expected a role of {', '.join(_ROLES)}, text as its content, "
            f"and a function with a name and arguments in each tool call ({error})."
        ) from error
    return message | {"content": text}


def _with_arguments(call: Mapping[str, Any]) -> Message:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    return {**call, "function": {"name": name, "arguments": arguments}}


def with_one_system(messages: Iterable[Message]) -> list[Message]:
    """All system messages, joined, come first. Templates drop or refuse one in another place."""
    given = list(messages)
    system = _joined(message["content"] for message in given if message["role"] == "system")
    first = [{"role": "system", "content": system}] if system else []
    return first + [message for message in given if message["role"] != "system"]


def for_template(turns: list[Message], traits: "Traits") -> list[Message]:
    """Of turns from `read_turns`. Nothing that was said is left out."""
    if any(turn["role"] == "system" for turn in turns[1:]) and not traits.takes_later_system:
        turns = with_one_system(turns)
    system = [turn for turn in turns[:1] if turn["role"] == "system"]
    turns = turns[len(system) :]
    if any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns):
        turns = _with_tool_rounds(turns, traits)
    if not traits.takes_repeated_roles:
        turns = list(_merged(turns))
    if not (system or turns) or not (
        (turns and turns[0]["role"] == "user") or traits.takes_greeting
    ):
        turns = [{"role": "user", "content": ""}, *turns]

    users = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
    if system and not traits.takes_system:
        return _with_preface(turns, users[:1], system[0]["content"])
    if system and turns and turns[-1]["role"] == "tool" and not traits.takes_system_before_results:
        return _with_preface(turns, users[-1:], system[0]["content"])
    return system + turns


def _with_tool_rounds(turns: list[Message], traits: "Traits") -> list[Message]:
    turns = list(_paired(turns, keep_any_id=traits.takes_any_id))
    if not traits.written_call:
        turns = list(map(_with_calls_as_text, turns))
    if not traits.takes_results:
        return [turn | {"role": "user"} if turn["role"] == "tool" else turn for turn in turns]
    if not traits.takes_parallel_calls:
        turns = list(_one_call_a_turn(turns))
    if not traits.takes_user_after_results:
        turns = list(_with_answers_to_results(turns))
    return turns


def _paired(turns: list[Message], *, keep_any_id: bool) -> Iterator[Message]:
    """Each call gets an id, and each result its call's id and name.

    Ollama's clients drop the ids. A result is then for the first open call of its tool.
    """
    made_up = (f"call{number:05}" for number in count())
    waiting: list[tuple[Any, Message]] = []  # each open call, after the id that it came with

    def usable(id: Any) -> Any:
        return id if id and (keep_any_id or _PLAIN_ID.fullmatch(str(id))) else next(made_up)

    for turn in turns:
        if "tool_calls" in turn:
            waiting = [(c.get("id"), c | {"id": usable(c.get("id"))}) for c in turn["tool_calls"]]
            yield turn | {"tool_calls": [call for _, call in waiting]}
        elif turn["role"] == "tool" and waiting:
            id, name = turn.get("tool_call_id"), turn.get("name")
            ranks = [(not id or id != was, name != c["function"]["name"]) for was, c in waiting]
            _, call = waiting.pop(ranks.index(min(ranks)))
            yield turn | {"tool_call_id": call["id"], "name": call["function"]["name"]}
        elif turn["role"] == "tool":
            yield turn | {"tool_call_id": usable(turn.get("tool_call_id"))}
        else:
            yield turn


def _with_calls_as_text(turn: Message) -> Message:
    """In the form that SmolLM3 writes, whose template would drop them."""
    if "tool_calls" not in turn:
        return turn
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in turn["tool_calls"])
    text = "\n".join([turn["content"], *(f"<tool_call>\n{each}\n</tool_call>" for each in calls)])
    return {key: turn[key] for key in turn if key != "tool_calls"} | {"content": text.lstrip()}


def _one_call_a_turn(turns: list[Message]) -> Iterator[Message]:
    """Each later call of a turn gets a turn of its own, just before its result."""
    later: dict[str, Message] = {}
    for turn in turns:
        if turn["role"] != "tool":
            yield from later.values()  # these got no result
            later = {}
        elif turn["tool_call_id"] in later:
            yield later.pop(turn["tool_call_id"])
        if calls := turn.get("tool_calls"):
            later = {call["id"]: NEW_TURN | {"tool_calls": [call]} for call in calls[1:]}
        yield turn | {"tool_calls": calls[:1]} if calls else turn
    yield from later.values()


def _with_answers_to_results(turns: list[Message]) -> Iterator[Message]:
    for index, turn in enumerate(turns):
        if index and (turns[index - 1]["role"], turn["role"]) == ("tool", "user"):
            yield {"role": "assistant", "content": " "}  # some templates refuse an empty one
        yield turn


def _merged(turns: list[Message]) -> Iterator[Message]:
    """One turn for each run of a role, as in Ollama. Tools' results stay apart."""
    for role, group in groupby(turns, lambda turn: turn["role"]):
        run = list(group)
        if role == "tool" or len(run) == 1:
            yield from run
        else:
            calls = [call for turn in run for call in turn.get("tool_calls", ())]
            merged = run[-1] | {"content": _joined(turn["content"] for turn in run)}
            yield merged | {"tool_calls": calls} if calls else merged


def _with_preface(turns: list[Message], places: list[int], text: str) -> list[Message]:
    """The system's text goes before the user's in one of `places`, or else in a turn of its own."""
    if not places:
        return [{"role": "user", "content": text}, *turns]
    at = places[0]
    prefaced = turns[at] | {"content": _joined([text, turns[at]["content"]])}
    return [*turns[:at], prefaced, *turns[at + 1 :]]


def _joined(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))
