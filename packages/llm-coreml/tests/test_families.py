"""The saved packages of each family against transformers in fp32."""

import shutil

import numpy as np
import pytest
from llm_support import (
    CONTEXTS,
    IDS,
    VOCABULARY,
    build,
    change_json,
    upstream_logits,
    worst_kl,
    write_checkpoint,
)

import bundle_spec
import llm_coreml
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
MINISTRAL = {"type": "yarn", "rope_theta": 50.0, "factor": 16.0, "llama_4_scaling_beta": 0.1}
MINISTRAL |= {"original_max_position_embeddings": 48, "mscale": 1.0, "mscale_all_dim": 0.5}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 4.0], "long_factor": [9.0, 9.0, 9.0]}
PHI4 = {"rope_scaling": LONGROPE, "partial_rotary_factor": 0.6, "rope_theta": 50.0}
PHI4 |= {"original_max_position_embeddings": 48, "max_position_embeddings": 999}
GRANITE = {"embedding_multiplier": 12, "attention_multiplier": 0.2, "residual_multiplier": 0.3}
GRANITE |= {"logits_scaling": 0.7, "tie_word_embeddings": True}
GRANITE4 = GRANITE | {"layer_types": 3 * ["attention"], "num_local_experts": 0, "mamba_n_heads": 4}
GRANITE4 |= {"shared_intermediate_size": 53, "position_embedding_type": "rope"}
LFM2 = {"full_attn_idxs": [1], "block_ff_dim": 100, "block_multiple_of": 7, "norm_eps": 0.02}


def scale_scores(model):
    """Gemma 4 leaves that to its gains. Gains of 1 would magnify fp16's rounding in each layer."""
    for layer in model.language_model.layers:
        layer.self_attn.q_norm.weight *= 0.3


GEMMA4 = {
    "change": scale_scores,
    "num_hidden_layers": 5,
    "layer_types": [
        f"{kind}_attention" for kind in ("sliding", "full", "sliding", "sliding", "full")
    ],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "pad_token_id": 0,
    "hidden_size_per_layer_input": 7,
    "vocab_size_per_layer_input": VOCABULARY,
    "head_dim": 6,
    "global_head_dim": 12,
    "sliding_window": 5,
    "final_logit_softcapping": 3.0,
    "rope_parameters": {
        "sliding_attention": BY_KIND["sliding_attention"],
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 90.0,
            "partial_rotary_factor": 0.5,
        },
    },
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
    "gemma 3, with a tower": (
        "gemma3_text",
        GEMMA
        | {
            "inside": "gemma3",
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "sliding_window_pattern": 3,
        },
    ),
    "gemma 4": ("gemma4_text", GEMMA4 | {"inside": "gemma4"}),
    "ministral 3": (
        "ministral3",
        {
            "inside": "mistral3",
            "rope_parameters": MINISTRAL,
            "head_dim": 12,
            "tie_word_embeddings": False,
        },
    ),
    "phi-3": ("phi3", {"sliding_window": 6}),
    "phi-4-mini": ("phi3", PHI4 | {"tie_word_embeddings": True, "sliding_window": 262_144}),
    "granite 3": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite 4": ("granitemoehybrid", GRANITE4),
    "lfm2": ("lfm2", LFM2),
    "lfm2, biased": (
        "lfm2",
        {"layer_types": ["full_attention", "conv", "conv"], "conv_bias": True, "conv_L_cache": 4}
        | {"block_auto_adjust_ff_dim": False, "tie_embedding": False},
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
    if case in ("gemma 3, with a tower", "ministral 3", "granite 3"):  # which load or end otherwise
        assert llm_coreml.verify(bundle, positions=8, engine="numpy").passed


@pytest.mark.parametrize("case", ["lfm2", "gemma 4"])
def test_other_kinds_of_cache_take_every_route(case, tmp_path):
    """In chunks of which some have no attention, or no state."""
    model_type, settings = CASES[case]
    model = write_checkpoint(tmp_path / "checkpoint", model_type, **settings)
    most = 1 if case == "lfm2" else 2
    bundle = build(tmp_path / "checkpoint", wide=[4], layers_per_chunk=most)
    result = llm_coreml.verify(bundle, positions=8, engine="numpy")
    routes = {row["subject"] for row in result.comparisons}
    assert (result.passed, routes >= {"rewind", "guesses", "change of context"}) == (True, True)
    assert (len(list(bundle.glob("chunk*"))), bundle_spec.validate(bundle)) == (3, [])

    # As the server has it: another client's request comes between two turns.
    decoder = open_decoder(bundle_spec.Session(bundle))
    decoder.share(lambda: None)
    for ids in (IDS[:40], IDS[::-1][:30]):
        decoder.logits(ids)
    before = decoder.computed_tokens
    assert (
        worst_kl(decoder.logits([*IDS[:33], 7]), upstream_logits(model, [*IDS[:33], 7])[-1]) < MATCH
    )
    assert decoder.computed_tokens == before + 1


def test_untrained_tokens_do_not_look_like_lost_writes(tmp_path):
    def untrained(model):
        model.embed_tokens.weight[0] = 0
        model.embed_tokens.weight[2] = model.embed_tokens.weight[1]

    write_checkpoint(tmp_path / "checkpoint", "lfm2", untrained, **LFM2)
    result = llm_coreml.verify(build(tmp_path / "checkpoint", context=19, wide=[4]), positions=8)
    assert (result.passed, result.findings) == (True, ())


@pytest.mark.parametrize("case", ["phi-4-mini", "ministral 3"])
def test_no_context_passes_the_length_at_which_upstreams_maths_changes(case, tmp_path):
    write_checkpoint(tmp_path / "checkpoint", CASES[case][0], **CASES[case][1])
    with pytest.raises(mlprogram.InputError, match="from 8 to 48"):
        build(tmp_path / "checkpoint", context=49)


def test_ministrals_fp8_is_read_as_transformers_reads_it(tmp_path):
    import torch
    from safetensors.torch import load_file, save_file

    model_type, settings = CASES["ministral 3"]
    write_checkpoint(folder := tmp_path / "checkpoint", model_type, **settings)
    tensors = load_file(folder / "model.safetensors")
    for name in [n for n in tensors if "language_model" in n and n.endswith("_proj.weight")]:
        scale = (tensors[name].abs().max() / 400).bfloat16()
        tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scale
        tensors[name.replace("weight", "activation_scale")] = torch.tensor(0.3).bfloat16()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    method = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    kept = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
    change_json(
        folder / "config.json", quantization_config=method | {"modules_to_not_convert": kept}
    )
    assert llm_coreml.verify(build(folder, context=19), positions=8, engine="numpy").passed


@pytest.mark.parametrize("case", ["phi-4-mini", "gemma 3, with a tower"])
def test_an_adapter_merges_under_the_checkpoints_own_names(case, tmp_path):
    import peft

    model_type, settings = CASES[case]
    model = write_checkpoint(tmp_path / "checkpoint", model_type, **settings)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained(tmp_path / "lora")
    bundle = build(tmp_path / "checkpoint", context=CONTEXTS[-1], adapter=tmp_path / "lora")
    found = Pipeline(bundle, engine="numpy").logits(IDS)
    assert worst_kl(found, upstream_logits(model, IDS)) < MATCH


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


def large_gates(model):
    model.layers[0].conv.in_proj.weight[120:] *= 3e4


@pytest.mark.parametrize(
    ("model_type", "change", "settings"),
    [
        ("lfm2", large_gates, LFM2 | {"conv_bias": True}),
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
        ({"model_type": "qwen3_5"}, "found qwen3_5"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "found mistral4"),
        ({"model_type": "granitemoehybrid", "layer_types": 3 * ["mamba"]}, "attention in every"),
        ({"model_type": "granitemoehybrid", "layer_types": 3 * ["attention"]}, "num_local_experts"),
        ({"model_type": "gemma4_text", "enable_moe_block": True}, "enable_moe_block"),
        (
            {"rope_scaling": {"type": "dynamic", "factor": 2}},
            "rope_scaling/rope_type.*found dynamic",
        ),
        ({"rope_parameters": LONGROPE}, "short_factor: expected 5 numbers"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor: expected a positive number"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "relu"}, "hidden_act: expected silu"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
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
