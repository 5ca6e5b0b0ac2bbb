import numpy as np
import pytest
import torch
from transformers import GPT2LMHeadModel
from zenz_support import script

from mlprogram import Error, InputError
from zenz_coreml import Pipeline, stand_in


def test_the_toy_converts_its_phrases_and_says_that_it_is_one(toy, caplog):
    pipeline = Pipeline(toy)
    assert "stand-in" in caplog.text
    for phrase in stand_in.phrases():
        conversion = pipeline.convert(phrase.reading, left_context=phrase.left_context)
        assert (conversion.text, conversion.stop_reason) == (phrase.text, "end")


def test_scores_are_those_of_transformers(toy, tmp_path):
    stand_in.write_checkpoint(tmp_path)
    model = GPT2LMHeadModel.from_pretrained(tmp_path, dtype=torch.float32)
    pipeline, drafts = Pipeline(toy, engine="numpy"), ["橋", "箸", "日本語", ""]
    prompt = pipeline._prompt("はし", {})
    expected = []
    for draft in drafts:
        output = [*pipeline._tokenizer.encode(draft), 3]
        labels = torch.tensor([[-100] * len(prompt) + output])
        expected.append(
            -len(output) * model(torch.tensor([prompt + output]), labels=labels).loss.item()
        )
    assert pipeline.score("はし", drafts) == pytest.approx(expected, abs=0.05)
    assert pipeline.convert("はし").log_probability == pytest.approx(expected[0], abs=1e-3)


def test_candidates_are_distinct_and_ranked_after_the_greedy_one(pipeline):
    found = pipeline.candidates("はし", count=4)
    texts, scores = [c.text for c in found], [c.log_probability for c in found]
    assert texts[0] == "橋"
    assert len(set(texts)) == 4
    assert scores[1:] == sorted(scores[1:], reverse=True)
    assert scores == pytest.approx(pipeline.score("はし", texts), abs=0.1)


@pytest.mark.parametrize(
    ("reading", "draft", "outcome", "prefix"),
    [
        ("にほんご", "日本語", "accepted", "日本語".encode()),
        ("にほんご", "日本後", "prefix", "日本語".encode()),
        ("にほんご", "二本語", "prefix", "日".encode()),
        ("にほん", "日本語", "end", "日本".encode()),
        ("ほっけ", "𩸽", "accepted", "𩸽".encode()),
        ("ほっけ", "𠮷", "prefix", "𩸽".encode()[:2]),  # the two share their first byte
    ],
)
def test_a_draft_is_checked_in_one_call(pipeline, monkeypatch, reading, draft, outcome, prefix):
    model, calls = pipeline._scorer._model, []
    predict = model.predict
    monkeypatch.setattr(model, "predict", lambda *a, **k: calls.append(1) or predict(*a, **k))
    result = pipeline.check(reading, draft)
    assert (result.outcome, result.prefix, len(calls)) == (outcome, prefix, 1)


def test_a_keystroke_computes_only_what_changed(pipeline):
    context = {"left_context": "来週の予定を教えてください。"}
    pipeline.check("にほん", "日本", **context)
    before = pipeline.computed_tokens
    cached = pipeline.check("にほんご", "日本語", **context)
    assert pipeline.computed_tokens - before == 1 + 3 + 3  # ゴ, the marker, the draft

    pipeline.reset()
    fresh = pipeline.check("にほんご", "日本語", **context)
    assert cached.log_probability == pytest.approx(fresh.log_probability, abs=0.05)


@pytest.mark.parametrize(
    ("reading", "output", "text", "reason"),
    [
        ("まつ", "本を" * 30, "本を", "loop"),
        ("まつ", "日本" + "語" * 30, "日本語", "loop"),
        ("ははは", "は" * 30, "ははは", "loop"),
        ("はははははは", "はははははは", "はははははは", "end"),
        ("いちおく", "100000000", "100000000", "end"),
        ("いっちょう", "1,000,000,000,000", "1,000,000,000,000", "end"),
        ("まつ", "本\uee00マツ", "本", "marker"),
        ("まつ", "本\uee0f", "本", "marker"),
        ("まつ", [2], "", "marker"),
        ("まつ", [540], "", "marker"),  # a spare row of the table
        ("あ", "abcdefghijklmnopqrstuvwxyz", "abcdefghijklmnopqr", "length"),
        ("あ", "a𩸽𠮷𠀋𡈽𡌛", "a𩸽𠮷𠀋𡈽", "length"),  # not half a character
    ],
)
def test_runaway_output_is_cut_and_the_reason_given(pipeline, reading, output, text, reason):
    conversion = script(pipeline, output).convert(reading)
    assert (conversion.text, conversion.stop_reason) == (text, reason)


def test_a_collapse_into_broken_bytes_stops_and_shows(pipeline):
    broken = pipeline._tokenizer.encode("𩸽")[1:2] * 30
    conversion = script(pipeline, broken).convert("まつ")
    assert (conversion.text, conversion.stop_reason) == ("\ufffd", "loop")


@pytest.mark.parametrize("length", [300, 600, 10**7])
def test_a_reading_too_long_for_the_context_is_an_error_not_a_cut_text(pipeline, length):
    with pytest.raises(InputError, match=r"too long.*in parts"):
        script(pipeline, "1" * 300).convert("ア" * length)


def test_logits_that_are_not_finite_are_an_error(pipeline):
    pipeline._scorer._rows = lambda ids, first: np.full((1, 9), np.nan)
    with pytest.raises(Error, match="not finite"):
        pipeline.convert("あ")


def test_on_a_mac_each_variant_gets_its_own_compute_units(fake_mac, random, toy):
    assert Pipeline(toy).convert("にほんご").text == "日本語"
    Pipeline(random.bundle, variant="stateless-8bit")
    Pipeline(random.bundle, compute_units="cpuOnly")
    assert [units for units, _ in fake_mac.loads] == ["CPU_AND_GPU", "ALL", "CPU_ONLY"]
