"""Anthropic's messages, by its own client, on the scripted stand-in."""

import anthropic
import pytest
from pydantic import TypeAdapter
from serve_support import CALL, PLACE, Place, named_events, user

TOOLS = [{"name": "weather", "input_schema": PLACE}]
SAID = user(f"«<think>Hm.</think>Wait.{CALL}{CALL}»")
THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.fixture(params=["whole", "streamed"])
def ask(server, request):
    def ask(messages, **others):
        given = {"model": "scripted", "max_tokens": 400, "messages": messages} | others
        if request.param == "whole":
            return server.anthropic.messages.create(**given)
        with server.anthropic.messages.stream(**given) as stream:
            return stream.get_final_message()

    return ask


def test_a_tool_loop(ask):
    first = ask(SAID, tools=TOOLS, thinking=THINKING)
    thought, text, *calls = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Hm.", "Wait.", "tool_use")
    assert [(call.name, call.input) for call in calls] == [("weather", {"city": "Köln"})] * 2
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": content}
        for call, content in zip(calls, ["A", [{"type": "text", "text": "B"}]], strict=True)
    ]
    turns = [{"role": "assistant", "content": first.content}]
    turns += user([*results, {"type": "text", "text": "ECHO"}])
    second = ask([*user("Hi"), *turns], system=[{"type": "text", "text": "S"}])
    seen = "[think False]system:S|user:Hi|assistant:Wait.[Köln][Köln]|tool:A|tool:B|user:ECHO|"
    assert (second.content[0].text, second.stop_reason) == (seen, "end_turn")


def test_each_way_to_end_and_the_usage(ask):
    cut, stopped = (
        ask(user("«abcd»"), max_tokens=2),
        ask(user("«abcd»"), stop_sequences=["x", "cd"]),
    )
    assert [(m.content[0].text, m.stop_reason, m.stop_sequence) for m in (cut, stopped)] == [
        ("ab", "max_tokens", None),
        ("ab", "stop_sequence", "cd"),
    ]
    usage = stopped.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens > 9, usage.output_tokens) == (
        1,
        True,
        4,
    )


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_required_call(ask, choice):
    (call,) = ask(user("«No.»"), tools=TOOLS, tool_choice=choice).content
    Place.model_validate(call.input)


def test_structured_output(server):
    answer = server.anthropic.messages.parse(
        model="scripted", max_tokens=99, messages=user('«{"city": "Oslo"}»'), output_format=Place
    )
    assert answer.parsed_output == Place(city="Oslo")


def test_every_answer_and_event_is_of_the_clients_own_types(server):
    request = {"model": "scripted", "messages": SAID, "tools": TOOLS, "thinking": THINKING}
    anthropic.types.Message.model_validate(server.post("/v1/messages", **request).json())
    sent = named_events(server.post("/v1/messages", **request, stream=True))
    TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python(sent)


def test_a_model_that_cannot_think_answers_all_the_same(ask):
    assert ask(user("Hi"), model="gemma", max_tokens=1, thinking=THINKING).usage.output_tokens <= 1


def test_errors(ask):
    with pytest.raises(anthropic.NotFoundError) as refusal:
        ask(user("Hi"), model="claude")
    assert refusal.value.body["error"]["type"] == "not_found_error"
    with pytest.raises(anthropic.APIStatusError, match="failed with KeyError"):
        ask(user("«So RAISE»"))
