"""Guesses save calls, and change no reply."""

import json
import random as seeded
from collections import Counter

import numpy as np
import pytest
from llm_support import write_checkpoint
from vector_checks import miswrite

import bundle_spec
import llm_coreml
import mlprogram
from coreml_model_kit.runtime import Sampler
from coreml_model_kit.runtime.llm import guesses, inputs, speculation
from llm_coreml import Pipeline
from llm_coreml.cli import app

CONTEXTS = (112, 160)
SCHEMA = {
    "type": "object",
    "properties": {"a long name": {"enum": ["yes", "no"]}, "count": {"type": "integer"}},
    "required": ["a long name", "count"],
    "additionalProperties": False,
}
TOOLS = [{"name": "f"}]
CALL = 'So.<tool_call>{"name": "f", "arguments": {}}</tool_call>'


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """Two of its layers see only a window, which is narrower than a call."""
    folder = tmp_path_factory.mktemp("speculation")
    kinds = ["sliding_attention", "full_attention", "sliding_attention"]
    window = {"use_sliding_window": True, "sliding_window": 7, "layer_types": kinds}
    write_checkpoint(folder / "c", "qwen3", max_position_embeddings=CONTEXTS[-1], **window)
    options = {"context": CONTEXTS, "prefill_length": 32, "bits": 16}
    return llm_coreml.build(folder / "b", checkpoint=folder / "c", **options)


def request(random):
    words = random.choices(["one ", "two ", "three ", "a b ", "1, "], k=random.randint(1, 12))
    options = {
        "seed": random.randrange(99),
        "temperature": random.choice([0, 0, 0.3, 1]),
        "top_k": random.choice([0, 3]),
        "max_tokens": random.choice([1, 9, 40, None]),
        "repetition_penalty": random.choice([1, 1, 1.3]),
        "frequency_penalty": random.choice([0, 0, 0.2]),
        "stop": random.choice([(), (), list("aeiou")]),
        "schema": random.choice([None, None, SCHEMA]),
    }
    if random.random() < 0.3:
        return "".join(words[:3]), options | {"tools": TOOLS, "schema": None, "max_tokens": 60}
    return "".join(words), options


def check_replies(bundle, rows, monkeypatch, requests=14):
    """Each row of logits is held to plain steps. Replies may part only at a near tie, so the plain
    reply's tokens are drawn for both, after checking that they were the likely choice."""
    plain, quick = (Pipeline(bundle, engine="numpy", rows=each) for each in (1, rows))
    quick._decoder.share(lambda: None)  # or so small a model would never repay a load
    random, draw, drawn, counts = seeded.Random(0), Sampler.draw, [], Counter()

    def record(sampler, logits, numbers, history):
        token = draw(sampler, logits, numbers, history)
        drawn.append((logits.copy(), token, script[len(drawn)] if script[len(drawn) :] else token))
        return drawn[-1][2]

    def follow(sampler, logits, numbers, history):
        expected, likely, token = drawn.pop(0)
        np.testing.assert_allclose(logits, expected, atol=0.03)
        counts["other draws"] += draw(sampler, logits, numbers, history) != likely
        return token

    # Random weights seldom copy, so some guesses are right on purpose, on any branch.
    propose = guesses.Guesser.propose

    def with_foresight(guesser, count, *arguments, branches=True, **options):
        found = propose(guesser, count, *arguments, branches=branches, **options)
        if not (right := [token for *_, token in drawn[: random.randrange(count + 1)]]):
            return found
        found = found[: count - len(right)] if branches else []
        parents = [0, *range(len(found) + 1, len(found) + len(right))]
        return found + [guesses.Guess(*each, 1.0) for each in zip(right, parents, strict=True)]

    monkeypatch.setattr(guesses.Guesser, "propose", with_foresight)
    for number in range(requests):
        text, options = request(seeded.Random(number))
        # Random weights call no tool, so a reply with tools is made to begin with a call.
        script = plain._vocabulary.tokenizer.encode_marked(CALL) if "tools" in options else []
        monkeypatch.setattr(Sampler, "draw", record)
        expected = plain.chat(text, **options)
        monkeypatch.setattr(Sampler, "draw", follow)
        if random.random() < 0.3:  # an abandoned stream leaves guesses in the cache
            whole = list(drawn)
            next(quick.stream(text, **options))
            drawn[:] = whole
        found = quick.chat(text, **options)
        assert (found, drawn) == (expected, [])
        counts.update({"tokens": expected.steps, "calls": found.steps, found.stop_reason: 1})
        counts["tool calls"] += len(found.tool_calls)
    assert counts["other draws"] <= 0.02 * counts["tokens"]
    return counts


@pytest.mark.parametrize("rows", ["auto", 4, 16])
def test_replies_are_those_of_plain_steps_from_fewer_calls(bundle, rows, monkeypatch):
    counts = check_replies(bundle, rows, monkeypatch, 24)
    assert counts["calls"] < 0.75 * counts["tokens"]
    assert counts.keys() >= {"stop", "length", "context"}
    assert counts["tool calls"] > 1


@pytest.mark.parametrize(
    ("function", "right", "wrong"),
    [
        pytest.param(
            inputs.Host.inputs,
            "is_ancestor[parent]",
            "is_ancestor[row - 1]",
            id="a branch sees its siblings",
        ),
        pytest.param(
            speculation.Lookahead._call,
            "    width, guesses =",
            "    decoder._cached[:] = ids[:-1]\n    width, guesses =",
            id="a row is left unwritten",
        ),
        pytest.param(
            speculation.Lookahead._call,
            "    decoder.prepare(",
            "    ids = [*ids, ids[-1]] if self.calls else ids\n    decoder.prepare(",
            id="the last token is fed twice",
        ),
        pytest.param(
            inputs.Host.inputs,
            "start + depths_of(parents, length)",
            "start + np.arange(length)",
            id="RoPE by row",
        ),
    ],
)
def test_that_fails_when_the_loop_is_broken(bundle, monkeypatch, function, right, wrong):
    miswrite(monkeypatch, function, right, wrong)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check_replies(bundle, 16, monkeypatch)


def test_a_side_branch_is_not_taken_for_the_text_that_its_rows_spell(bundle):
    quick, plain = (Pipeline(bundle, engine="numpy", rows=rows)._decoder for rows in (4, 1))
    quick.prepare([5, 6], 1, is_prompt=True)
    quick.check(4, [5, 6], [7, 8], [0, 0])
    np.testing.assert_allclose(
        quick.logits([5, 6, 7, 8, 9]), plain.logits([5, 6, 7, 8, 9]), atol=0.03
    )


def test_a_copy_is_taken_up_again_after_an_edit():
    text = list(range(10, 30))
    for edit, rest in (([], 15), ([99], 14), ([99], 15), ([98, 99], 15)):  # drop, add or replace
        guesser = guesses.Guesser(guesses.Memory(), [*text, 1])
        for token in (*text[:4], *edit, rest):
            guesser.append(token)
        assert [each.token for each in guesser.propose(3)] == [rest + 1, rest + 2, rest + 3]


def test_a_schemas_own_tokens_take_no_calls(bundle):
    reply = Pipeline(bundle, rows=16).chat("Hi", schema={"const": {"a long name": "a long value"}})
    assert (json.loads(reply.text), reply.steps <= 1 + reply.tokens // 8) == (
        {"a long name": "a long value"},
        True,
    )


def test_a_turn_copies_no_cache_and_a_served_model_loads_nothing_twice(bundle, monkeypatch):
    pipeline, calls = Pipeline(bundle, rows=16), Counter()
    pipeline._decoder.share(lambda: None)
    for owner, name in ((mlprogram, "load"), (bundle_spec.Session, "hand_over")):
        monkeypatch.setattr(owner, name, lambda *_, name=name: calls.update([name]))
    for text, limit in (("one " * 12, None), ("A title?", 3), ("one " * 12, None)):
        reply = pipeline.chat(text, max_tokens=limit, temperature=0)
    assert (reply.stop_reason, calls) == ("context", {})


def test_a_build_seeds_the_guesses_only_from_the_models_own_texts(toy, bundle):
    seeded_memory = Pipeline(toy, rows=16)._generator.speculator.memory
    token = int(np.load(toy / "sidecars/successors.npy")[0, 1])
    assert seeded_memory.successors((-1, token))
    assert not (bundle / "sidecars/successors.npy").exists()


@pytest.mark.parametrize("rows", ["8", "0", "many"])
def test_rows_that_the_bundle_lacks_are_refused(bundle, run_cli, rows):
    result = run_cli(app, "chat", bundle, "Hi", "--rows", rows)
    assert (result.code, "--rows: expected auto" in result.err) == (2, True)
