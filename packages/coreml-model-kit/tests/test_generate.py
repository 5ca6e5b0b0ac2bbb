"""Generation, over a decoder that follows a script."""

from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
from hypothesis import given, strategies as st

from coreml_model_kit.runtime import Generator, Tokenizer
from mlprogram import InputError

END, PROMPT = 256, [1, 2]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    signs = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    made = tokenizers.Tokenizer(tokenizers.models.BPE({s: i for i, s in enumerate(signs)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(["<end>"])
    made.add_tokens(["<é>"])
    made.save(str(path := tmp_path_factory.mktemp("bytes") / "tokenizer.json"))
    return Tokenizer(path)


def generator(tokenizer, logits, calls=None):
    def noted(ids):
        (calls if calls is not None else []).append(len(ids))
        return logits(ids[len(PROMPT) :])

    return Generator(
        SimpleNamespace(logits=noted, rows=1, context=200), tokenizer, [END], {"temperature": 0}
    )


def saying(tokenizer, text, calls=None):
    """Its likeliest token is a spare row of the table, which must never be drawn."""
    script = [*tokenizer.encode(text), END]
    rows = np.eye(300)
    return generator(tokenizer, lambda reply: rows[script[len(reply)]] + 2 * rows[299], calls)


@given(
    st.text("abé🎄", max_size=12), st.lists(st.text("abé🎄", min_size=1, max_size=3), max_size=3)
)
def test_a_reply_ends_before_the_first_stop_string_to_be_completed(tokenizer, text, stops):
    stream = saying(tokenizer, text).generate(PROMPT, stop=stops)
    pieces = list(stream)
    said = next((text[:n] for n in range(len(text) + 1) if any(s in text[:n] for s in stops)), None)
    expected = text if said is None else said[: min(said.find(s) for s in stops if s in said)]
    assert "".join(pieces) == stream.reply.text == expected
    assert stream.reply.stop_reason == ("end" if said is None else "stop")


def test_text_that_was_held_back_comes_out_at_the_limit(tokenizer):
    reply = saying(tokenizer, "xabc").generate(PROMPT, stop="abd", max_tokens=3).finish()
    assert (reply.text, reply.stop_reason) == ("xab", "length")


def test_nothing_runs_until_it_is_asked_for_or_after_it_is_abandoned(tokenizer):
    stream = saying(tokenizer, "aéb", calls := []).generate(PROMPT)
    assert calls == []
    assert [next(stream), next(stream), next(stream)] == ["a", "", "é"]
    assert (calls, stream.reply) == ([2, 3, 4], None)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, "aaaaa"),
        ({"presence_penalty": 1.5}, "abaaa"),
        ({"frequency_penalty": 0.4}, "aaaba"),
        ({"repetition_penalty": 2}, "abcaa"),
        ({"repetition_penalty": 2, "penalty_window": 1}, "ababa"),
        ({"presence_penalty": 1.5, "penalty_window": 1}, "ababa"),
        ({"repetition_penalty": 2, "presence_penalty": 2, "penalty_window": 0}, "aaaaa"),
    ],
)
def test_penalties(tokenizer, options, text):
    logits = np.zeros(258)
    logits[tokenizer.encode("abc")] = 5, 4, 3
    assert (
        generator(tokenizer, lambda _: logits)
        .generate(PROMPT, max_tokens=5, **options)
        .finish()
        .text
        == text
    )


@pytest.mark.parametrize(("min_p", "drawn"), [(0.1, "abc"), (0.2, "ab"), (0.5, "a")])
def test_min_p_drops_what_is_far_less_likely_than_the_best(tokenizer, min_p, drawn):
    logits = np.zeros(258)
    logits[tokenizer.encode("abc")] = 5, 4, 3  # shares of 1, 0.37 and 0.14
    stream = generator(tokenizer, lambda _: logits).generate(PROMPT, max_tokens=99, min_p=min_p)
    assert set(stream.finish().text) == set(drawn)


@pytest.mark.parametrize(
    "options",
    [
        {"min_p": 2},
        {"penalty_window": -1},
        {"stop": [""]},
        {"presence_penalty": np.nan},
        {"top_p": 0},
        {"seed": -1},
    ],
)
def test_a_bad_option_is_refused_before_the_first_token(tokenizer, options):
    with pytest.raises(InputError):
        saying(tokenizer, "a").generate(PROMPT, **options)


def test_an_added_token_is_text_until_it_is_reserved(tokenizer):
    fresh = Tokenizer(tokenizer._path)
    assert (fresh.encode("<é>"), fresh.to_bytes([257, END]).decode()) == ([257], "<é>")
    fresh.reserve(["<é>"])
    assert fresh.to_bytes(ids := fresh.encode("<é><end>")).decode() == "<é><end>"
    assert (max(ids) < END, fresh.to_bytes([257])) == (True, b"")
