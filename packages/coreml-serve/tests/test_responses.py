"""OpenAI's responses, by its own client, on the scripted stand-in."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from serve_support import CALL, PLACE, Place, named_events, user

PATH = "/v1/responses"
TOOLS = [{"type": "function", "name": "weather", "parameters": PLACE}]
SAID = f"«<think>Hm.</think>Wait.{CALL}{CALL}»"


def respond(server, stream, **request):
    if not stream:
        return server.openai.responses.create(model="scripted", **request)
    with server.openai.responses.stream(model="scripted", **request) as events:
        return events.get_final_response()


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop(server, stream):
    first = respond(server, stream, input=SAID, tools=TOOLS)
    thought, _, *calls = first.output
    assert (thought.summary[0].text, first.output_text) == ("Hm.", "Wait.")
    assert [(c.name, json.loads(c.arguments)) for c in calls] == [("weather", {"city": "Köln"})] * 2
    assert 0 < first.usage.output_tokens_details.reasoning_tokens <= len("(Hm.)")
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": output}
        for call, output in zip(calls, ["A", [{"type": "input_text", "text": "ECHO"}]], strict=True)
    ]
    items = [*user("Hi"), *(item.model_dump() for item in first.output), *results]
    second = respond(server, stream, input=items, instructions="S", reasoning={"effort": "none"})
    seen = "[think False]system:S|user:Hi|assistant:Wait.[Köln][Köln]|tool:A|tool:ECHO|"
    assert (second.output_text, second.status) == (seen, "completed")


def test_every_answer_and_event_is_of_the_clients_own_types(server):
    request = {"model": "scripted", "input": SAID, "tools": TOOLS}
    Response.model_validate(server.post(PATH, **request).json())
    sent = named_events(server.post(PATH, **request, stream=True))
    TypeAdapter(list[ResponseStreamEvent]).validate_python(sent)
    assert [event["sequence_number"] for event in sent] == list(range(len(sent)))
    done = [event["item"] for event in sent if event["type"] == "response.output_item.done"]
    assert sent[-1]["response"]["output"] == done


def test_structured_output_and_a_required_call(server):
    request = {"model": "scripted", "input": '«{"city": "Oslo"}»', "reasoning": {"effort": "none"}}
    assert server.openai.responses.parse(**request, text_format=Place).output_parsed.city == "Oslo"
    for choice in ("required", {"type": "function", "name": "weather"}):
        (call,) = server.openai.responses.create(**request, tools=TOOLS, tool_choice=choice).output
        Place.model_validate_json(call.arguments)


def test_a_reply_that_is_cut_short_is_incomplete(server):
    answer = respond(server, False, input="«abc»", max_output_tokens=2)
    assert (answer.output_text, answer.status, answer.incomplete_details.reason) == (
        "ab",
        "incomplete",
        "max_output_tokens",
    )


def test_a_failure_in_a_stream_raises(server):
    with pytest.raises(openai.APIError, match="failed with KeyError"):
        respond(server, True, input="«So RAISE»")


def test_references_as_the_ai_package_sends_them(server):
    """Nothing is stored. A whole answer's id holds its text, and a streamed one's cannot."""

    def ask(stream, *later):
        output = respond(server, stream, input="«<think>Hm.</think>Да»").output
        references = [{"type": "item_reference", "id": item.id} for item in output]
        return server.post(PATH, model="scripted", input=[*user("Hi"), *references, *later])

    (message,) = ask(False, *user("ECHO")).json()["output"]
    assert message["content"][0]["text"] == "user:Hi|assistant:Да|user:ECHO|"
    error = ask(True, *user("ECHO")).json()["error"]
    assert (error["param"], "store: false" in error["message"]) == ("input[2]", True)
    call = {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"}
    answer = ask(True, call, {"type": "function_call_output", "call_id": "a", "output": "«»"})
    assert (answer.status_code, answer.headers["x-dropped-messages"]) == (200, "1")
