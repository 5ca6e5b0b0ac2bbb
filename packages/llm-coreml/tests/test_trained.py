"""Trained SmolLM2-135M-Instruct in 16 bits, against transformers."""

import json

import pytest
from llm_support import upstream_logits

import bundle_spec
import mlprogram
from bundle_spec.metrics import kl_divergence
from coreml_model_kit.runtime.llm.speculation import Lookahead
from llm_coreml import Pipeline, samples, upstream
from llm_coreml.runtime.bundle import open_decoder

pytestmark = pytest.mark.hub
QUESTIONS = ["What is the capital of France?", "Write a haiku about rain.", "Was ist 12 mal 12?"]
NEAR_TIE = 0.05  # in logits


@pytest.fixture(scope="module")
def model(smollm2_bundle):
    import torch
    from transformers import AutoModelForCausalLM

    with upstream.CHECKPOINT.open(None) as source:
        return AutoModelForCausalLM.from_pretrained(source.folder, dtype=torch.float32).eval()


@pytest.fixture(scope="module")
def pipeline(smollm2_bundle):
    return Pipeline(smollm2_bundle)


@pytest.mark.parametrize(("engine", "bound"), [("numpy", 2e-4), ("numpy-fp16", 1e-3)])
def test_it_matches_by_prefill_and_by_steps_with_room_in_fp16(
    smollm2_bundle, model, pipeline, engine, bound
):
    ids = pipeline.prompt_ids(samples.messages())[:192]
    expected, trace = upstream_logits(model, ids), mlprogram.Trace() if "fp16" in engine else None
    decoder = open_decoder(bundle_spec.Session(smollm2_bundle, engine=engine, trace=trace))
    found = [row for block in decoder.all_logits(ids) for row in block]
    assert sum(map(kl_divergence, found, expected)) / len(ids) < bound
    ends = [1, *range(60, 68)]
    assert (
        sum(kl_divergence(decoder.logits(ids[:n]), expected[n - 1]) for n in ends) / len(ends)
        < bound
    )
    if trace:
        assert trace.faults == []
        assert min(peak.headroom for peak in trace.peaks) >= 2


def test_it_is_valid_and_has_no_lint_warning(smollm2_bundle):
    assert bundle_spec.validate(smollm2_bundle) == []
    assert {finding.severity for finding in bundle_spec.lint(smollm2_bundle)} <= {"note"}


@pytest.mark.parametrize("question", QUESTIONS)
@pytest.mark.parametrize("rows", ["auto", 16])
def test_greedy_replies_are_transformers_but_for_near_ties(
    model, smollm2_bundle, monkeypatch, question, rows
):
    seen, logits = [], Lookahead.logits
    monkeypatch.setattr(Lookahead, "logits", lambda *given: seen.append(given[1]) or logits(*given))
    reply = Pipeline(smollm2_bundle, rows=rows).chat(question, max_tokens=30)
    ids, start = seen[-1] + [2] * (reply.stop_reason == "end"), reply.prompt_tokens
    rows = upstream_logits(model, ids)[start - 1 : -1]
    assert (rows.max(-1) - rows[range(len(rows)), ids[start:]]).max() < NEAR_TIE
    assert question != QUESTIONS[0] or "Paris" in reply.text


def test_it_answers_in_a_schema(pipeline):
    schema = {
        "type": "object",
        "properties": {"capital": {"type": "string"}},
        "required": ["capital"],
    }
    reply = pipeline.chat(
        QUESTIONS[0], schema=schema | {"additionalProperties": False}, max_tokens=30
    )
    assert json.loads(reply.text) == {"capital": "Paris"}
