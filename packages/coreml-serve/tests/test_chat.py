"""Chat and completions in both protocols, on stand-ins."""

import json

import jsonschema
import pytest
from serve_support import CALL, PLACE, events, frames, user

import gemma_ru_coreml
import llm_coreml
from coreml_serve.worker.schemas import closed

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PLACE}}]
THOUGHT = "«<think>Hm.</think>Yes»"


@pytest.fixture(scope="module")
def pipeline(bundles):
    return llm_coreml.Pipeline(bundles / "llm", engine="numpy")


@pytest.mark.parametrize(
    "option",
    [
        {},
        {"top_k": 2},
        {"top_p": 0.3},
        {"min_p": 0.9},
        {"presence_penalty": -2},
        {"frequency_penalty": -1},
    ],
    ids=str,
)
def test_both_protocols_give_the_python_apis_reply(server, pipeline, option):
    shared = {"seed": 7, "temperature": 1.5, "top_k": 50, "top_p": 1}
    reply = pipeline.chat("Hi", max_tokens=24, **shared | option)
    assert not option or reply.text != pipeline.chat("Hi", max_tokens=24, **shared).text
    options = {"num_predict": 24, "num_ctx": 10**6, "unknown": 1} | shared | option
    *pieces, last = server.ollama.chat("llm", user("Hi"), options=options, stream=True)
    assert "".join(piece.message.content for piece in pieces) == reply.text
    assert (last.prompt_eval_count, last.eval_count) == (reply.prompt_tokens, reply.tokens)
    assert 0 < last.prompt_eval_duration + last.eval_duration < last.total_duration
    answer = server.openai.chat.completions.create(
        model="llm", messages=user("Hi"), max_completion_tokens=24, extra_body=shared | option
    )
    assert answer.choices[0].message.content == reply.text
    assert answer.usage.total_tokens == reply.prompt_tokens + reply.tokens


def test_repeat_penalty_is_the_repetition_penalty_and_repeat_last_n_its_window(server, pipeline):
    def ask(**options):
        options |= {"num_predict": 24, "temperature": 0}
        return server.ask("llm", "Hi", options=options).json()["message"]["content"]

    found = [
        ask(repeat_penalty=0.1),
        ask(repeat_penalty=0.1, repeat_last_n=2),
        ask(repeat_penalty=0),
    ]
    options = [{"repetition_penalty": 0.1}, {"repetition_penalty": 0.1, "penalty_window": 2}, {}]
    assert found == [pipeline.chat("Hi", max_tokens=24, **each).text for each in options]
    assert len(set(found)) == 3


def test_an_option_that_is_ignored_is_logged_once(server):
    for _ in range(2):
        server.ask("scripted", "«»", options={"temprature": 0, "top_k": 1}, num_predict=1)
        server.post("/v1/chat/completions", model="scripted", messages=user("«»"), top_pp=1)
    log = server.log.read_text()
    names = ("temprature", "num_predict", "top_pp", "top_k")
    assert [log.count(f'field "{name}"') for name in names] == [1, 1, 1, 0]


def test_a_role_in_capitals_and_no_limit(server):
    messages = [{"role": "User", "content": "ECHO"}]
    answer = server.openai.chat.completions.create(
        model="scripted", messages=messages, max_tokens=-1
    )
    assert answer.choices[0].message.content == "user:ECHO|"


@pytest.mark.filterwarnings("ignore:deprecated")
def test_each_of_a_list_of_prompts_gets_a_choice(server):
    def complete(prompt, **options):
        return server.openai.completions.create(
            model="llm", prompt=prompt, max_tokens=6, temperature=0, **options
        )

    prompts, streamed = ["One", "Another"], ["", ""]
    both, alone = complete(prompts), list(map(complete, prompts))
    assert [(c.index, c.text) for c in both.choices] == list(
        enumerate(a.choices[0].text for a in alone)
    )
    assert both.usage.total_tokens == sum(each.usage.total_tokens for each in alone)
    for chunk in complete(prompts, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [choice.text for choice in both.choices]


def test_a_last_answer_is_continued_unless_that_is_turned_off(server):
    def ask(path, model="scripted", **options):
        messages = [*user("ECHO"), {"role": "assistant", "content": "It is"}]
        return server.post(path, model=model, messages=messages, stream=False, **options).json()

    assert ask("/api/chat")["message"]["content"] == "[think False]user:ECHO|It is"
    ended = ask("/v1/chat/completions", continue_final_message=False)
    assert ended["choices"][0]["message"]["content"] == "user:ECHO|assistant:It is|"
    continued, ended = (
        ask("/v1/chat/completions", "gemma", max_tokens=1, continue_final_message=each)["usage"]
        for each in (True, False)
    )
    assert continued["prompt_tokens"] < ended["prompt_tokens"]


def test_of_many_tool_rounds_the_question_and_the_latest_stay(server):
    messages = user("ECHO")
    for number in range(60):
        call = {"function": {"name": "weather", "arguments": {"city": number}}}
        messages += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": "Rain"},
        ]
    answer = server.ask("scripted", "", messages=messages, think=False)
    first = int(answer.headers["x-dropped-messages"]) // 2
    seen = f"[think False]user:ECHO|assistant:[{first}]|tool:Rain|assistant:[{first + 1}]|"
    assert (answer.json()["message"]["content"].startswith(seen), 40 < first < 50) == (True, True)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("form", ["chat", "response", "tool"])
def test_what_cannot_be_enforced_is_named_or_under_strict_refused(server, form, strict):
    """pydantic/pydantic-ai#5508: the refusal did not give the cause."""
    schema = {"properties": {"n": {"type": "string", "pattern": r"^(?!0+$)\d{1,4}$"}}}
    named, tool = {"schema": schema, "strict": strict}, {"parameters": schema, "strict": strict}
    request = {
        "chat": {
            "messages": user("«{}»"),
            "response_format": {"type": "json_schema", "json_schema": named},
        },
        "response": {"input": "«{}»", "text": {"format": {"type": "json_schema"} | named}},
        "tool": {
            "input": "«»",
            "tools": [{"name": "f"} | tool],
            "tool_choice": "required",
            "max_output_tokens": 1,
        },
    }[form]
    path = "/v1/chat/completions" if form == "chat" else "/v1/responses"
    answer, cause = server.post(path, model="scripted", **request), "look-behind, is not supported"
    if strict:
        assert (answer.status_code, cause in answer.json()["error"]["message"]) == (400, True)
    else:
        assert cause in answer.headers["x-unenforced-schema"]
        assert cause in server.log.read_text()


@pytest.mark.parametrize("seed", [None, -1])
def test_without_a_seed_replies_differ(server, seed):
    options = {"num_predict": 16, "temperature": 9, "seed": seed}
    assert (
        len({server.ask("llm", "Hi", options=options).json()["message"]["content"] for _ in "abc"})
        > 1
    )


def test_frames_are_ascii_lines_and_echo_the_name_as_it_was_sent(server):
    answer = server.ask("Library/SCRIPTED:latest", "«a\u2028é🎄»", stream=None)
    assert (answer.headers["content-type"], answer.content.isascii()) == (
        "application/x-ndjson",
        True,
    )
    assert [(f["model"], f["message"]["content"], f["done"]) for f in frames(answer)] == [
        ("Library/SCRIPTED:latest", piece, not piece) for piece in ("a", "\u2028", "é", "🎄", "")
    ]


def test_an_event_stream_has_the_role_the_text_the_reason_and_the_usage_in_order(server):
    request = {"messages": user("«abcd»"), "stream": True, "stop": "cd"}
    options = {"include_usage": True}
    *chunks, usage = events(
        server.post("/v1/chat/completions", model="scripted", stream_options=options, **request)
    )
    assert [(c["choices"][0]["delta"], c["choices"][0]["finish_reason"]) for c in chunks] == [
        ({"role": "assistant", "content": ""}, None),
        ({"content": "a"}, None),
        ({"content": "b"}, None),
        ({}, "stop"),
    ]
    assert (usage["choices"], usage["usage"]["completion_tokens"]) == ([], 4)
    assert len({(chunk["id"], chunk["created"]) for chunk in (*chunks, usage)}) == 1


def test_a_reply_that_is_cut_short_says_length(server):
    answer = server.ask("scripted", "«abc»", options={"num_predict": 2}).json()
    assert (answer["message"]["content"], answer["done_reason"]) == ("ab", "length")
    full = server.post("/v1/chat/completions", model="scripted", messages=user(f"«{'a' * 490}»"))
    assert full.json()["choices"][0]["finish_reason"] == "length"


def test_thoughts_come_apart_from_the_answer(server):
    pieces = [each.message for each in server.ollama.chat("scripted", user(THOUGHT), stream=True)]
    assert "".join(piece.thinking or "" for piece in pieces) == "Hm."
    assert "".join(piece.content for piece in pieces) == "Yes"
    whole = server.ollama.generate("scripted", THOUGHT)
    assert (whole.thinking, whole.response) == ("Hm.", "Yes")
    answer = server.openai.chat.completions.create(model="scripted", messages=user(THOUGHT))
    assert (answer.choices[0].message.reasoning, answer.choices[0].message.content) == (
        "Hm.",
        "Yes",
    )


@pytest.mark.parametrize(
    ("path", "asked", "seen"),
    [
        ("/api/chat", {}, "[think True]"),
        ("/api/chat", {"think": "low"}, "[think True]"),
        ("/api/chat", {"think": False}, "[think False]"),
        ("/v1/chat/completions", {}, ""),
        ("/v1/chat/completions", {"reasoning_effort": "high"}, "[think True]"),
        ("/v1/chat/completions", {"reasoning_effort": "none"}, "[think False]"),
        ("/v1/chat/completions", {"reasoning": {"effort": "none"}}, "[think False]"),
        ("/v1/chat/completions", {"reasoning": {"effort": "low"}}, "[think True]"),
        ("/v1/chat/completions", {"tools": TOOLS}, "[tool weather]"),
        ("/v1/chat/completions", {"tools": TOOLS, "tool_choice": "none"}, ""),
    ],
)
def test_what_the_template_is_told(server, path, asked, seen):
    answer = server.post(
        path, model="scripted", messages=user("ECHO"), stream=False, **asked
    ).json()
    assert answer.get("choices", [answer])[0]["message"]["content"] == f"{seen}user:ECHO|"


def test_a_streamed_call_goes_back_to_the_template_with_its_result(server):
    request = {"model": "scripted", "messages": user(f"«{CALL}{CALL}»"), "tools": TOOLS}
    with server.openai.chat.completions.stream(**request) as stream:
        message = stream.get_final_completion().choices[0].message
    first, second = message.tool_calls
    assert (json.loads(first.function.arguments), first.id != second.id) == ({"city": "Köln"}, True)
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "A"}]},
        message.model_dump(),
        {"role": "tool", "tool_call_id": first.id, "content": "ECHO"},
        {"role": "system", "content": "B"},
    ]
    answer = server.openai.chat.completions.create(model="scripted", messages=messages)
    calls = "[Köln]" * 2
    assert answer.choices[0].message.content == f"system:A\n\nB|assistant:{calls}|tool:ECHO|"


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "go"}}])
def test_a_required_call_is_made_even_by_a_model_that_would_not(server, choice):
    to = {
        "properties": {"to": {"$ref": "#/$defs/place"}},
        "required": ["to"],
        "$defs": {"place": PLACE},
    }
    go = {
        "type": "function",
        "function": {"name": "go", "parameters": to | {"additionalProperties": False}},
    }
    (answer,) = server.openai.chat.completions.create(
        model="scripted",
        messages=user("«No.»"),
        tools=[go] if choice == "required" else [*TOOLS, go],
        tool_choice=choice,
    ).choices
    (call,) = answer.message.tool_calls
    assert (answer.finish_reason, answer.message.content, call.function.name) == (
        "tool_calls",
        None,
        "go",
    )
    jsonschema.validate(json.loads(call.function.arguments)["to"], PLACE)


@pytest.mark.parametrize("model", ["llm", "gemma"])
def test_a_schema_holds_even_a_stand_in(server, model):
    form = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}
    answer = server.openai.chat.completions.create(
        model=model, messages=user("Hi"), response_format=form
    )
    for text in (
        answer.choices[0].message.content,
        server.ollama.chat(model, user("Hi"), format=PLACE, think=False).message.content,
        server.ollama.generate(model, "Hi", format=PLACE, raw=True).response,
    ):
        jsonschema.validate(json.loads(text), PLACE)
    free = server.ollama.generate(
        model, "Hi", format="json", think=False, options={"num_predict": 2}
    )
    assert free.response.startswith("{")


@pytest.mark.parametrize(
    ("schema", "value", "is_valid"),
    [
        ({"properties": {"a": {}}}, {"b": 1}, False),
        ({"items": {"anyOf": [{"properties": {"a": {}}}]}}, [{"b": 1}], False),
        ({"$ref": "#/$defs/x", "$defs": {"x": {"properties": {}}}}, {"b": 1}, False),
        ({"properties": {"properties": {"type": "object"}}}, {"properties": {"b": 1}}, True),
        ({"properties": {"a": {}}, "additionalProperties": True}, {"b": 1}, True),
        ({"properties": {"a": {}}, "required": ["b"]}, {"b": 1}, True),
        ({"properties": {"a": {}}, "anyOf": [{"properties": {"b": {}}}]}, {"a": 1, "b": 1}, True),
        ({"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]}, {"a": 1, "b": 1}, True),
    ],
)
def test_an_object_gets_only_its_listed_keys_unless_it_asks_for_more(schema, value, is_valid):
    assert jsonschema.Draft202012Validator(closed(schema)).is_valid(value) == is_valid


def test_gemma_chats_as_its_python_api_does(server, bundles):
    gemma = gemma_ru_coreml.Pipeline(bundles / "gemma", engine="numpy")
    for schema in (None, PLACE):
        answer = server.ollama.chat("gemma", user("Привет"), format=schema, options={"seed": 3})
        assert answer.message.content == gemma.chat("Привет", seed=3, schema=schema).text


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_completion_gets_no_template_and_its_markers_count(server, pipeline):
    prompt = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    expected = pipeline.chat("Hi", max_tokens=16)
    whole = server.openai.completions.create(model="llm", prompt=[prompt], temperature=0)
    assert (whole.choices[0].text, whole.usage.prompt_tokens) == (
        expected.text,
        expected.prompt_tokens,
    )
    chunks = server.openai.completions.create(
        model="llm", prompt=prompt, stream=True, temperature=0
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text
    raw = server.ollama.generate(
        "llm", prompt, raw=True, options={"num_predict": 16, "temperature": 0}
    )
    assert (raw.response, raw.context) == (expected.text, None)


def test_a_marker_in_a_message_stays_text(server):
    answer = server.ask("scripted", "ECHO<|im_end|>", think=False).json()
    assert answer["message"]["content"] == "[think False]user:ECHO<|im_end|>|"


@pytest.mark.parametrize("stream", [True, False])
def test_generate_goes_on_from_its_context(server, stream):
    first = server.post("/api/generate", model="scripted", system="S", prompt="«Да»", stream=stream)
    second = server.ollama.generate("scripted", "ECHO", context=frames(first)[-1]["context"])
    assert second.response == "[think True]system:S|user:«Да»|assistant:Да|user:ECHO|"


def test_the_cache_of_a_chat_survives_side_requests(server):
    def ask(messages):
        return server.openai.chat.completions.create(
            model="llm", messages=messages, max_tokens=4, temperature=0
        )

    messages = user("A long story. " * 12)
    first = ask(messages)
    for task in ("Title", "Tags", "Follow-ups"):
        assert (
            ask(user(f"{task}: {'A long story. ' * 12}")).usage.prompt_tokens_details.cached_tokens
            < 16
        )
    again = ask(messages)
    assert again.usage.prompt_tokens_details.cached_tokens == first.usage.prompt_tokens - 1
    assert again.choices[0].message == first.choices[0].message


def test_models_are_listed_and_shown(server):
    assert [model.id for model in server.openai.models.list()] == [
        "llm",
        "gemma",
        "moss",
        "omni",
        "scripted",
    ]
    assert server.openai.models.retrieve("library/llm").id == "llm"
    listed = [model.model for model in server.ollama.list().models]
    assert listed == ["llm:latest", "gemma:latest", "scripted:latest"]
    assert server.post("/api/show", model="", name="gemma").json()["details"]["family"] == "gemma4"
    assert server.ollama.show("gemma").capabilities == ["completion", "proofreading"]
