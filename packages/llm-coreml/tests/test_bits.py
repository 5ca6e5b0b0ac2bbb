"""`build --bits`, on random checkpoints. They show that the maths is kept, and no more than that:
what a width costs on trained weights is in the benchmark.
"""

import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from llm_support import (
    CONTEXTS,
    IDS,
    TEXT,
    VOCABULARY,
    build,
    change_json,
    mean_kl,
    record,
    upstream_logits,
    write_checkpoint,
)
from test_families import CASES, GEMMA, large_gains, large_stream

import bundle_spec
import llm_coreml
import mlprogram
from coreml_model_kit.converter import Compressor, Forward, Past, Recipe, to_dense
from coreml_model_kit.converter.compression.journal import Journal
from coreml_model_kit.jobs import cut_texts, open_texts
from coreml_model_kit.runtime import Vocabulary
from coreml_model_kit.soft_cap import soft_cap
from llm_coreml.cli import app
from llm_coreml.converter.models import open_model
from llm_coreml.runtime.bundle import open_decoder
from mlprogram.internal import Package

SIZES = {"hidden_size": 96, "num_attention_heads": 3, "num_key_value_heads": 1}
SIZES |= {"intermediate_size": 128, "num_hidden_layers": 2}


def small(checkpoint, name="bundle", **options):
    return build(checkpoint, name, context=CONTEXTS[-1], **options)


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    checkpoint = tmp_path_factory.mktemp("bits") / "checkpoint"
    model = write_checkpoint(checkpoint, attention_bias=True, mlp_bias=True, **SIZES)
    bundles = {bits: small(checkpoint, str(bits), bits=bits) for bits in (4, 6, 8)}
    return SimpleNamespace(checkpoint=checkpoint, logits=upstream_logits(model, IDS), at=bundles)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("case", CASES)
def test_the_rotated_model_in_numpy_is_upstreams_with_and_without_a_cache(case, bits, tmp_path):
    model_type, settings = CASES[case]
    expected = upstream_logits(write_checkpoint(tmp_path / "c", model_type, **settings), IDS)
    model = open_model(tmp_path / "c", None).architecture([IDS], bits)
    forward, (head,) = Forward(model), model.weights.rows("lm_head.weight", np.arange(VOCABULARY))

    def logits(ids, past=None):
        hidden = forward.hidden(np.array([ids, ids[::-1]]), past=past)[0]
        return soft_cap(hidden @ head.T, model.logit_cap)

    np.testing.assert_allclose(logits(IDS), expected, atol=2e-3)
    logits(IDS[:40], past := Past(len(IDS)))
    np.testing.assert_allclose(logits(IDS[40:], past), expected[40:], atol=2e-3)


def test_two_more_bits_remove_most_of_the_error(biased):
    four, six, eight = (mean_kl(bundle, biased.logits) for bundle in biased.at.values())
    # A fault in the maths would be there at every width. A mean of 6 leaves some matrices at 4.
    assert four > 4 * six > 25 * eight


@pytest.mark.parametrize("case", ["lfm2", "gemma 4"])
def test_other_blocks_are_calibrated_and_rounded_too(case, tmp_path):
    model_type, settings = CASES[case]
    expected = upstream_logits(write_checkpoint(tmp_path / "c", model_type, **settings), IDS)
    (text := tmp_path / "text.txt").write_text(TEXT)
    five, eight = (
        mean_kl(small(tmp_path / "c", str(bits), bits=bits, calibration=text), expected)
        for bits in (5, 8)
    )
    assert 0.5 > five > 5 * eight


@pytest.mark.parametrize("bits", [4, 6, 8])
def test_each_width_is_valid_has_no_lint_warning_and_is_on_record(biased, bits):
    bundle = biased.at[bits]
    assert bundle_spec.validate(bundle) == []
    assert {finding.severity for finding in bundle_spec.lint(bundle)} <= {"note"}
    written = record(bundle)
    assert (written["bits"], written["calibration"]["source"]) == (bits, "self")
    assert (
        (written["stored_bits"] <= bits) if bits == 6 else (0 < written["stored_bits"] - bits < 0.3)
    )
    layers = sum(each["bytes"] for name, each in written["weights"].items() if "layers" in name)
    blob = next(bundle.glob("chunk1.mlpackage/**/weight.bin")).stat().st_size
    assert layers < blob < layers + 30_000  # the headers, biases, gains and rotations


def test_below_8_bits_a_layer_rotates_each_norms_output_and_the_mlps_once(biased):
    def products(bits):
        package = Package(biased.at[bits] / "chunk1.mlpackage")
        ops = package.function(package.description.default_function).body.ops
        return Counter(op.name.partition("_linear")[0] for op in ops if op.type == "linear")

    assert (products(8)["l1_attn"], products(8)["l1_mlp"]) == (4, 3)
    assert (products(4)["l1_attn"], products(4)["l1_mlp"]) == (4 + 1, 3 + 2)


def test_the_texts_are_the_models_own_continuations(biased):
    """What it wrote is far likelier to it than the same tokens are in other places."""
    from transformers import AutoModelForCausalLM

    model, gains = AutoModelForCausalLM.from_pretrained(biased.checkpoint), []
    for ids in np.load(biased.at[8] / "sidecars/calibration_ids.npy")[2::3]:  # the plain texts
        rows, drawn = upstream_logits(model, ids.tolist())[40:-1], ids[41:]
        gains.append(rows[range(len(rows)), drawn] - rows[range(len(rows)), drawn[::-1]])
    assert np.mean(gains) > 0.7


def test_a_template_that_prints_the_date_gets_a_fixed_one(biased, tmp_path):
    checkpoint = shutil.copytree(biased.checkpoint, tmp_path / "checkpoint")
    template = "{{ strftime_now('%d') }}{{ raise_exception('no') if messages[1:] }}"
    change_json(checkpoint / "tokenizer_config.json", chat_template=template)
    vocabulary = Vocabulary(checkpoint)
    expected = [*vocabulary.tokenizer.encode("01 March 2025"), -1]
    assert open_texts(vocabulary)[:2, : len(expected)].tolist() == [expected, expected]


def test_a_matrix_that_does_no_harm_is_not_widened(tmp_path):
    def mute_the_first_layer(model):
        model.layers[0].mlp.down_proj.weight *= 0.01
        model.layers[0].self_attn.o_proj.weight *= 0.01

    write_checkpoint(tmp_path / "checkpoint", change=mute_the_first_layer, **SIZES)
    stored = record(small(tmp_path / "checkpoint", bits=5.25))["weights"]
    forms = [{v["form"] for n, v in stored.items() if f"layers.{i}" in n} for i in range(2)]
    assert forms[0] == {"pal4"}
    assert "pal6" in forms[1]


def test_a_spike_in_one_input_is_rounded_well_at_8_bits_too(tmp_path):
    def spike_at_one_token(model):
        layer = model.layers[0]
        layer.self_attn.o_proj.weight *= 0.01
        row = model.embed_tokens.weight[IDS[0]] / layer.post_attention_layernorm.weight
        layer.mlp.gate_proj.weight[5] = layer.mlp.up_proj.weight[5] = 10 * row

    write_checkpoint(tmp_path / "c", change=spike_at_one_token, **SIZES)
    model, name = (
        open_model(tmp_path / "c", None).architecture([IDS], 8),
        "layers.0.mlp.down_proj.weight",
    )
    assert model.spiky == {name}

    def error_in_that_column():
        journal = Journal(tmp_path / f"with-{len(model.spiky)}")
        journal.folder.mkdir()
        compressor = Compressor(model, Recipe(8, model.matrices), journal)
        compressor.calibrate(np.random.default_rng(0).choice(IDS, (8, 64)), "file")
        return np.linalg.norm((to_dense(compressor.matrix(name)) - model.matrix(name))[:, 5])

    spread, model.spiky = error_in_that_column(), ()
    assert spread < error_in_that_column() / 3


def test_a_model_that_is_cut_up_is_no_worse(biased, monkeypatch):
    monkeypatch.setattr("llm_coreml.converter.layout.CHUNK_BYTES", 60_000)
    monkeypatch.setattr("llm_coreml.converter.layout.MAX_AXIS", 100)
    monkeypatch.setattr("coreml_model_kit.converter.llm.chunks.MAX_AXIS", 32)
    bundle = small(biased.checkpoint, "cut", bits=6)
    assert (bundle / "chunk2.mlpackage").exists()
    assert mean_kl(bundle, biased.logits) < 2 * mean_kl(biased.at[6], biased.logits)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("model_type", "change", "settings"),
    [("llama", large_stream, {}), ("gemma3_text", large_gains, GEMMA)],
)
def test_large_values_keep_two_doublings_of_headroom(tmp_path, model_type, change, settings, bits):
    model = write_checkpoint(
        tmp_path / "checkpoint", model_type, change, intermediate_size=128, **settings
    )
    bundle = small(tmp_path / "checkpoint", bits=bits, calibration="none")
    session = bundle_spec.Session(bundle, trace=mlprogram.Trace())
    found = np.concatenate(list(open_decoder(session).all_logits(IDS)))
    assert session.trace.faults == []
    assert min(peak.headroom for peak in session.trace.peaks) >= 2
    assert np.corrcoef(found.ravel(), upstream_logits(model, IDS).ravel())[0, 1] > 1 - 2.0 ** (
        2 - bits
    )


class TestCalibration:
    def test_a_file_gives_the_same_bundle_however_it_was_saved(self, biased, tmp_path):
        (tmp_path / "a").write_text(TEXT, encoding="utf-8")
        (tmp_path / "b").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16") + b"\r\0\n\0")
        first, second = (
            bundle_spec.Session(small(biased.checkpoint, n, bits=4, calibration=tmp_path / n))
            for n in "ab"
        )
        assert first.manifest["files"] == second.manifest["files"]
        assert record(first.path)["calibration"]["source"] == "file"
        assert not any("calibration" in name for name in first.manifest["files"])

    def test_a_long_file_is_sampled_to_its_end(self, biased):
        vocabulary = Vocabulary(biased.checkpoint)
        ids = cut_texts(vocabulary.tokenizer, "a" * 10**7 + "b" * 10**7, "long", [])
        a, b = vocabulary.tokenizer.encode("ab")
        assert (ids.shape, (ids == a).mean(), ids[-1, -1]) == ((192, 128), 0.5, b)

    @pytest.mark.parametrize(
        ("text", "bits", "message"),
        [("Short.", 4, "at least 512 tokens"), (None, 4, "text.txt"), (TEXT, 16, "need none")],
        ids=["short", "missing", "16 bits"],
    )
    def test_a_bad_one_is_named(self, biased, run_cli, tmp_path, text, bits, message):
        if text:
            (tmp_path / "text.txt").write_text(text, encoding="utf-8")
        options = [
            "--bits",
            bits,
            "--calibration",
            tmp_path / "text.txt",
            "--out",
            tmp_path / "out",
        ]
        result = run_cli(app, "build", "--checkpoint", biased.checkpoint, *options)
        assert (result.code, message in result.err) == (2, True)
        assert not (tmp_path / "out").exists()


class TestBlame:
    def verify(self, bundle):
        return llm_coreml.verify(bundle, positions=8, engine="numpy", record=False)

    @pytest.mark.parametrize(
        ("broken", "rule", "cure"),
        [
            (None, None, None),
            ("coreml_model_kit.converter.compression.recipe.compress", "layers", "self, or with"),
            ("coreml_model_kit.converter.llm.head.quantize", "head", "--bits 16"),
        ],
    )
    def test_a_coarse_part_is_named(self, biased, monkeypatch, broken, rule, cure):
        if broken:
            from coreml_model_kit.converter import quantize

            monkeypatch.setattr(broken, lambda weight, *_, **__: quantize(weight, 4))
        result = self.verify(small(biased.checkpoint, str(rule), bits=8, calibration="none"))
        assert result.passed == (not broken)
        blamed = [(each.rule, cure in each.cure) for each in result.findings]
        assert blamed == ([(f"verify-{rule}", True)] if broken else [])

    def test_a_lost_cache_is_not_put_down_to_rounding(self, biased, monkeypatch):
        monkeypatch.setattr(
            "coreml_model_kit.runtime.llm.chain.Chain.can_share_states", lambda *_: False
        )
        monkeypatch.setattr("bundle_spec.Session.hand_over", lambda *_: None)
        assert [each.rule for each in self.verify(biased.at[8]).findings] == ["verify-cache"]
