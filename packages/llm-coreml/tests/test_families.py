"""The saved packages of each family against transformers in fp32."""

import shutil

import numpy as np
import pytest
from llm_support import (
    CONTEXTS,
    IDS,
    build,
    change_json,
    upstream_logits,
    worst_kl,
    write_checkpoint,
)

import bundle_spec
import mlprogram
from coreml_model_kit.errors import CheckpointError
from llm_coreml import Pipeline
from llm_coreml.converter import headroom
from llm_coreml.runtime.bundle import open_decoder

MATCH = 1e-3
TRAINED = {"factor": 8.0, "original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 2.0} | TRAINED
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
GEMMA = {"head_dim": 14, "sliding_window": 5, "query_pre_attn_scalar": 20}
BY_KIND = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
    "full_attention": {"rope_type": "linear", "factor": 3.0, "rope_theta": 900.0},
}
CASES = {
    "llama, biased": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 8}),
    "llama 3": ("llama", {"rope_scaling": LLAMA3, "rope_theta": 50.0, "tie_word_embeddings": True}),
    "llama, no groups": ("llama", {"without": ["num_key_value_heads"]}),
    "mistral": ("mistral", {"sliding_window": 6, "head_dim": 12, "num_key_value_heads": 1}),
    "mistral, no window": (
        "mistral",
        {"sliding_window": None, "rope_parameters": BY_KIND["full_attention"]},
    ),
    "qwen2": (
        "qwen2",
        WINDOW | {"max_window_layers": 2, "rope_scaling": {"type": "yarn"} | TRAINED},
    ),
    "qwen2, window off": ("qwen2", {"sliding_window": 4, "max_window_layers": 0}),
    "qwen3": ("qwen3", {"attention_bias": True, "tie_word_embeddings": True}),
    "smollm3": ("smollm3", {"no_rope_layers": [0, 1, 0]} | WINDOW),
    "smollm3, by interval": ("smollm3", {"no_rope_layer_interval": 2}),
    "gemma 3": (
        "gemma3_text",
        GEMMA
        | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma 3, as saved now": (
        "gemma3_text",
        GEMMA
        | {"layer_types": ["full_attention", *2 * ["sliding_attention"]]}
        | {"rope_parameters": BY_KIND, "final_logit_softcapping": 3.0},
    ),
}


def by_steps(session):
    decoder = open_decoder(session, "never")
    return [decoder.logits(IDS[: position + 1]) for position in range(len(IDS))]


@pytest.mark.parametrize("case", CASES)
def test_prefill_and_steps_match_at_every_position(case, tmp_path):
    model_type, settings = CASES[case]
    expected = upstream_logits(
        write_checkpoint(tmp_path / "checkpoint", model_type, **settings), IDS
    )
    bundle = build(tmp_path / "checkpoint", context=CONTEXTS[-1])
    found = Pipeline(bundle, engine="numpy").logits(IDS)
    assert (found.dtype, found.shape) == (np.float32, expected.shape)
    assert worst_kl(found, expected) < MATCH
    np.testing.assert_allclose(found, expected, atol=0.1)  # KL does not see an offset
    assert worst_kl(by_steps(bundle_spec.Session(bundle, engine="numpy")), expected) < MATCH
    assert bundle_spec.validate(bundle) == []


@pytest.mark.parametrize(
    "change",
    [{"rope_theta": 2e4}, {"rms_norm_eps": 0.02}, {"model_type": "mistral", "sliding_window": 43}],
)
def test_a_setting_that_is_slightly_off_does_not_match(random, tmp_path, change):
    change_json(
        shutil.copytree(random.checkpoint, tmp_path / "checkpoint") / "config.json", **change
    )
    bundle = build(tmp_path / "checkpoint", context=CONTEXTS[-1])
    assert worst_kl(Pipeline(bundle, engine="numpy").logits(IDS), random.logits) > MATCH


def test_a_model_past_the_neural_engines_limits_is_cut_up(tmp_path, monkeypatch):
    """Into chunks, its head into slices, and each MLP into parts."""
    monkeypatch.setattr("llm_coreml.converter.layout.CHUNK_BYTES", 110_000)
    monkeypatch.setattr("llm_coreml.converter.layout.MAX_AXIS", 100)
    monkeypatch.setattr("coreml_model_kit.converter.llm.chunks.MAX_AXIS", 30)
    expected = upstream_logits(write_checkpoint(tmp_path / "checkpoint", mlp_bias=True), IDS)
    session = bundle_spec.Session(bundle := build(tmp_path / "checkpoint"), engine="numpy")
    graphs = session.manifest["graphs"]
    assert list(graphs) == ["chunk1", "chunk2", "head"]
    assert graphs["head"]["functions"]["decode"]["outputs"]["logits"]["shape"] == [1, 1, 3, 92]
    assert worst_kl(by_steps(session), expected) < MATCH
    assert worst_kl(Pipeline(bundle, engine="numpy").logits(IDS), expected) < MATCH
    assert bundle_spec.validate(bundle) == []


def large_stream(model):
    model.layers[0].mlp.up_proj.weight *= 3e4
    model.layers[1].self_attn.v_proj.weight *= 3e4


def large_gains(model):
    model.layers[0].post_feedforward_layernorm.weight *= 2e5
    model.layers[1].mlp.down_proj.weight *= 3e4
    model.layers[2].self_attn.o_proj.weight *= 3e4


def large_keys(model):
    """In the pair that turns least, as Qwen2.5's biases are said to be."""
    model.layers[0].self_attn.k_proj.bias[4::10] = 4000
    model.layers[0].self_attn.q_proj.bias[4::10] = 10


@pytest.mark.parametrize(
    ("model_type", "change", "settings"),
    [
        ("llama", large_stream, {}),
        ("gemma3_text", large_gains, GEMMA),
        ("qwen2", large_keys, {"rope_theta": 1e12}),
    ],
)
def test_large_values_are_left_two_doublings_below_overflow(
    tmp_path, monkeypatch, model_type, change, settings
):
    model = write_checkpoint(tmp_path / "checkpoint", model_type, change, **settings)

    def headroom_of(name):
        try:
            bundle = build(tmp_path / "checkpoint", name, context=CONTEXTS[-1])
            session = bundle_spec.Session(bundle, trace=mlprogram.Trace())
            list(open_decoder(session).all_logits(IDS))
        except mlprogram.Error:  # a weight or a logit is not finite
            return -1
        return -1 if session.trace.faults else min(peak.headroom for peak in session.trace.peaks)

    assert headroom_of("scaled") >= 2
    found = Pipeline(tmp_path / "scaled", engine="numpy").logits(IDS)
    assert worst_kl(found, upstream_logits(model, IDS)) < MATCH
    monkeypatch.setattr(headroom, "_CEILING", 1e30)
    monkeypatch.setattr(headroom, "_COARSE_SCORES", 1e30)
    assert headroom_of("plain") < 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "ministral3"}, "found ministral3"),
        (
            {"rope_scaling": {"type": "dynamic", "factor": 2}},
            "rope_scaling/rope_type.*found dynamic",
        ),
        ({"rope_parameters": {"rope_type": "longrope"}}, "found longrope"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor: expected a positive number"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "relu"}, "hidden_act: expected silu"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"model_type": "qwen3", "layer_types": 3 * ["linear_attention"]}, "layer_types"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "malformed"),
        ({"num_key_value_heads": 4}, "a divisor of 6"),
        ({"attention_bias": True}, r"lacks the tensor .*q_proj\.bias"),
        ({"num_hidden_layers": 2}, r"unexpected tensor model\.layers\.2"),
        ({"intermediate_size": 78}, r"expected .* of shape \[78, 60\]"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(random, tmp_path, change, message):
    change_json(
        shutil.copytree(random.checkpoint, tmp_path / "checkpoint") / "config.json", **change
    )
    with pytest.raises(CheckpointError, match=message):
        build(tmp_path / "checkpoint")
    assert not (tmp_path / "bundle").exists()
