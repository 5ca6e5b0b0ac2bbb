"""Thoughts, tool calls and schemas, from a decoder that follows a script and from the stand-in."""

import json
import re
from itertools import pairwise

import jsonschema
import numpy as np
import pytest
from hypothesis import given, strategies as st
from llm_scripted import scripted, template
from llm_support import write_sentencepiece

from coreml_model_kit.runtime import Vocabulary
from coreml_model_kit.runtime.llm.messages import split_reply
from llm_coreml import Pipeline, stand_in
from llm_coreml.cli import app
from mlprogram import InputError

TOOLS = [{"type": "function", "function": {"name": "f"}}]
CALL = '{"name": "f", "arguments": {"x": "</tool_call>"}}'
ARGUMENTS = {"x": "</tool_call>"}
SCHEMA = {
    "type": "object",
    "properties": {
        "pick": {"enum": ["é", "b"]},
        "n": {"type": "integer", "minimum": 3, "maximum": 9},
    },
    "required": ["pick", "n"],
    "additionalProperties": False,
}


BARE = template("{{ f | tojson }}")
MISTRAL = template("[TOOL_CALLS]{{ [f] | tojson }}")


def reply_to(folder, raw, **options):
    return scripted(Vocabulary(folder), raw, **options)[0]


@pytest.mark.parametrize(
    ("source", "raw", "thinking", "text", "calls"),
    [
        (None, "<think>\nHm.\n</think>\n\nYes. ", "Hm.", "Yes. ", 0),
        (None, "<think>Hm.</think>\n<think>\n\n</think>\nYes.", "Hm.", "Yes.", 0),
        (None, "<think>One.</think><think>Two.</think>Yes.", "One.\nTwo.", "Yes.", 0),
        (None, "<think>Cut sho", "Cut sho", "", 0),
        (None, "Write <think> or {x}.", "", "Write <think> or {x}.", 0),
        (
            None,
            f"<think>a</think>So:\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}",
            "a",
            "So:",
            2,
        ),
        (None, f"So:<tool_call>{CALL}</tool_call>It is 4.", "", "So:", 1),
        (None, '<tool_call>{"name": "g"}', "", '<tool_call>{"name": "g"}', 0),
        (None, "<tool_call>{oops}</tool_call>", "", "<tool_call>{oops}</tool_call>", 0),
        (BARE + "<think>\n", "Open.</think>Done", "Open.", "Done", 0),
        (BARE, CALL.replace("arguments", "parameters"), "", "", 1),
        (BARE, '{"name": "Ann"}', "", '{"name": "Ann"}', 0),
        (BARE, f"Like {CALL}", "", f"Like {CALL}", 0),
        (MISTRAL, f"[TOOL_CALLS] [{CALL}, {CALL}]", "", "", 2),
        (MISTRAL, '[TOOL_CALLS]f[ARGS]{"x": "</tool_call>"}', "", "", 1),
    ],
    ids=range(15),
)
def test_thoughts_and_calls_are_taken_out_of_a_reply(tmp_path, source, raw, thinking, text, calls):
    if source:
        write_sentencepiece(tmp_path, ["[TOOL_CALLS]", "[ARGS]"], source)
    else:
        stand_in.write_checkpoint(tmp_path)
    reply = reply_to(tmp_path, raw, tools=TOOLS)
    assert (reply.thinking, reply.text) == (thinking, text)
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("f", ARGUMENTS)] * calls
    ids = {call["id"] for call in reply.message.get("tool_calls", ())}
    assert len(ids) == calls
    assert all(re.fullmatch(r"[a-z0-9]{9}", id) for id in ids)


def test_without_tools_a_call_is_text(tmp_path):
    stand_in.write_checkpoint(tmp_path)
    assert reply_to(tmp_path, raw := f"<tool_call>{CALL}</tool_call>").text == raw


@given(
    st.lists(
        st.sampled_from(["<think>", "</think>", "<tool_call>", CALL, " ", "\n", "a", "<", "{"]),
        max_size=7,
    ),
    st.sampled_from([None, "<tool_call>", "{"]),
)
def test_what_was_streamed_is_never_taken_back(parts, opener):
    raw = "".join(parts)
    seen = [split_reply(raw[:end], opener, is_whole=False) for end in range(len(raw) + 1)]
    for earlier, later in pairwise([*seen, split_reply(raw, opener, is_whole=True)]):
        assert later[0].startswith(earlier[0])
        assert later[1].startswith(earlier[1])


@pytest.fixture(scope="module")
def pipeline(toy):
    return Pipeline(toy, engine="numpy")


@pytest.mark.parametrize("seed", range(3))
def test_even_noise_keeps_to_a_schema(pipeline, seed):
    reply = pipeline.chat("Hi", schema=SCHEMA, temperature=2, seed=seed)
    assert reply.stop_reason == "end"
    jsonschema.validate(json.loads(reply.text), SCHEMA)


def test_a_schema_leaves_the_thoughts_free(tmp_path):
    stand_in.write_checkpoint(tmp_path)
    raw = '<think>Not JSON.</think>{"pick": "b", "n": 4}'
    reply = reply_to(tmp_path, raw, schema=SCHEMA, thinking=True)
    assert (reply.thinking, json.loads(reply.text)) == ("Not JSON.", {"pick": "b", "n": 4})


def test_beside_a_schema_a_last_answer_is_not_continued(toy):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}]
    reply, prompt = scripted(Vocabulary(toy / "tokenizer"), "4", messages, schema={"const": 4})
    assert (reply.text, "Well,<|im_end|>" in prompt) == ("4", True)


def test_what_a_schema_leaves_unenforced_is_logged(pipeline, caplog):
    pipeline.stream("Hi", schema={"type": "array", "uniqueItems": True})
    assert "uniqueItems" in caplog.text


def test_a_later_turn_computes_only_what_is_new(pipeline):
    messages = [{"role": "user", "content": "A long question. " * 9}]
    first = pipeline.chat(messages, schema=SCHEMA)
    before = pipeline.computed_tokens
    second = pipeline.chat(
        [*messages, first.message, {"role": "user", "content": "And?"}], max_tokens=1
    )
    assert pipeline.computed_tokens - before < second.prompt_tokens - 150


def test_an_abandoned_stream_leaves_the_next_reply_as_it_would_be(pipeline):
    whole, stream = pipeline.chat("Hi", max_tokens=9), pipeline.stream("Something else")
    next(stream), next(stream)
    assert (pipeline.chat("Hi", max_tokens=9), stream.reply) == (whole, None)


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        (" ", {}, "empty"),
        ([], {}, "empty"),
        ("a" * 600, {}, r"takes 6\d\d tokens.*context of 512"),
        ("a" * 10**7, {}, "more than 512"),
        ("\udcff", {}, "not valid Unicode"),
        ([{"role": "robot", "content": "a"}], {}, "Message 1"),
        (["a"], {}, "Message 1"),
        ([{"role": "system", "text": "a"}, {"role": "user", "content": "b"}], {}, "Message 1"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "Message 1"),
        ("a", {"schema": {"type": "nonsense"}}, "schema cannot be used"),
        ("a", {"schema": {"$ref": "#/nowhere"}}, "schema cannot be used"),
    ],
    ids=range(11),
)
def test_a_bad_chat_is_refused_at_the_call(pipeline, messages, options, message):
    with pytest.raises(InputError, match=message):
        pipeline.stream(messages, **options)


@pytest.mark.parametrize("ids", [[], [-1], [10**6], [1.5], [[1]], [1] * 513])
def test_bad_ids_are_refused(pipeline, ids):
    with pytest.raises(InputError):
        pipeline.logits(ids)


class TestCommands:
    def test_each_way_to_give_a_message_gives_the_same_reply(self, toy, run_cli, tmp_path):
        def chat(*arguments, stdin=b""):
            return json.loads(
                run_cli(app, "chat", toy, *arguments, "--json", "--max-tokens", 4, stdin=stdin).out
            )

        (text := tmp_path / "text").write_text("Ola\u0301\nHi\n", "utf-16", newline="\r\n")
        (turns := tmp_path / "turns").write_text(
            json.dumps([{"role": "user", "content": "Ola\u0301\nHi"}])
        )
        expected = chat("Olá\nHi")
        assert expected.keys() == {
            "text",
            "thinking",
            "tool_calls",
            "stop_reason",
            "steps",
            "prompt_tokens",
            "tokens",
        }
        assert chat("--file", text) == chat("--messages", turns) == expected
        assert chat("Ola\u0301\nHi") == expected
        assert chat("--encoding", "cp1252", stdin="Olá\nHi".encode("cp1252")) == expected
        assert chat("More", "--messages", turns)["prompt_tokens"] > expected["prompt_tokens"]

    def test_a_terminal_holds_a_conversation(self, toy, run_cli, monkeypatch):
        monkeypatch.setattr("coreml_model_kit.cli.chat._is_typed", lambda: True)
        result = run_cli(app, "chat", toy, "--json", "--max-tokens", 1, stdin=b"Hi\n\nHi\n")
        first, second = (json.loads(line)["prompt_tokens"] for line in result.out.splitlines())
        assert second > 1.5 * first

    def test_a_file_of_the_wrong_kind_is_named(self, toy, run_cli, tmp_path):
        (path := tmp_path / "turns.json").write_text("{}")
        result = run_cli(app, "chat", toy, "--messages", path)
        assert (result.code, "turns.json: expected a JSON list" in result.err) == (2, True)

    def test_perplexity_is_transformers(self, random, run_cli):
        import torch

        text = "Ten bytes." * 3
        ids = Pipeline(random.bundle).encode(text)
        windows = [torch.tensor([ids[start : start + 10]]) for start in (0, 10, 20)]
        losses = [random.model(each, labels=each).loss.item() for each in windows]
        result = run_cli(
            app, "evaluate", random.bundle, "-", "--window", 10, "--json", stdin=text.encode()
        )
        expected = {
            "tokens": 27,
            "window": 10,
            "perplexity": pytest.approx(np.exp(np.mean(losses)), 0.01),
        }
        assert json.loads(result.out) == expected
        assert "too short" in run_cli(app, "evaluate", random.bundle, "-").err

    def test_benchmark(self, random, run_cli):
        result = run_cli(app, "benchmark", random.bundle, "--tokens", 2, "--runs", 1, "--json")
        timings = json.loads(result.out)["timings"]
        assert min(timings[f"{kind}_rate"] for kind in ("decode", "step", "prefill")) > 0
