"""The saved `step`, and each of its rewrites beside the plain form."""

import shutil

import numpy as np
import pytest
import torch
from omnivoice_support import MASK, build, change_tensors, random_codes, rules, save_graph

import mlprogram
from bundle_spec import Session
from coreml_model_kit.checkpoint.tensors import Tensors
from coreml_model_kit.converter import PlainRecipe
from coreml_model_kit.converter.graph import layers
from coreml_model_kit.converter.graph.package import save_package
from coreml_model_kit.converter.graph.tensor import op
from omnivoice_coreml.contract import Bucket
from omnivoice_coreml.converter import step
from omnivoice_coreml.converter.checkpoint import Config
from omnivoice_coreml.converter.headroom import fit_projections
from omnivoice_coreml.reference.model import Model
from omnivoice_coreml.runtime.graphs import Graphs, step_inputs

TEXT = [274, 5, 275, 278, 40, 41, 900, 1087, 279]
SMALL = Bucket(64, 32)
GAIN = 330  # brings a planted projection to about 45000


@pytest.fixture(scope="module")
def graphs(bundle, settings):
    return Graphs(Session(bundle, engine="numpy"), settings)


def run(package, engine, codes):
    trace = mlprogram.Trace() if engine == "numpy-fp16" else None
    model = mlprogram.load(package, engine=engine, trace=trace)
    return model.predict(step_inputs(SMALL, TEXT, None, codes, MASK)), trace


def test_it_has_the_published_inputs_and_outputs(bundle):
    functions = mlprogram.describe(bundle / "step.mlpackage").functions
    assert set(functions) == {"c224_t32", "c288_t96"}
    signature = functions["c288_t96"]
    features = {**signature.inputs, **signature.outputs}
    assert {name: (f.dtype, f.shape) for name, f in features.items()} == {
        "input_ids": ("int32", (1, 8, 384)),
        "audio_mask": ("float16", (1, 384)),
        "valid": ("float16", (1, 384)),
        "tokens": ("int32", (1, 8, 96)),
        "scores": ("float16", (1, 8, 96)),
    }


def test_no_op_follows_the_argmax(bundle):
    findings = mlprogram.lint(bundle / "step.mlpackage", neural_engine=True)
    assert {finding.rule for finding in findings} == {"ane-edge-op"}


def test_changing_the_last_position_changes_the_first_output(graphs, settings):
    """A causal export only drones: https://github.com/kizuna-ai-lab/sokuji/issues/351"""
    codes = random_codes(12, masked=0.5)
    changed = codes.copy()
    changed[:, -1] = (codes[:, -1] + 1) % MASK
    before, after = (graphs.step(settings.buckets[0], TEXT, None, c)[1] for c in (codes, changed))
    assert np.abs(before - after)[:, 0].max() > 0.02


def test_what_the_padding_holds_changes_nothing(bundle, settings):
    bucket, codes = settings.buckets[0], random_codes(20, masked=0.5)
    model = mlprogram.load(bundle / "step.mlpackage", bucket.function, engine="numpy")
    inputs = step_inputs(bucket, TEXT, random_codes(9), codes, MASK)
    noisy = np.where(inputs["valid"], inputs["input_ids"], random_codes(bucket.length))
    first, second = (model.predict(inputs | {"input_ids": i}) for i in (inputs["input_ids"], noisy))
    np.testing.assert_array_equal(first["scores"][..., -20:], second["scores"][..., -20:])


def test_one_frame_in_the_largest_bucket_stays_finite_in_fp16(bundle, settings):
    """Rows of padding gave NaN: https://github.com/k2-fsa/OmniVoice/issues/172"""
    bucket, trace = settings.buckets[-1], mlprogram.Trace()
    model = mlprogram.load(bundle / "step.mlpackage", bucket.function, trace=trace)
    outputs = model.predict(step_inputs(bucket, TEXT, None, random_codes(1, masked=1), MASK))
    assert np.isfinite(outputs["scores"]).all()
    assert not trace.faults


def test_block_diagonal_attention_equals_one_masked_attention(tmp_path):
    def forward(q, k, v, mask):
        return step.block_diagonal_attention(q, k, v, [mask[:, :, :7], mask[:, :, 7:]])

    shape = (1, 3, 8, 12)
    path = save_graph(tmp_path / "a.mlpackage", forward, q=shape, k=shape, v=shape, m=(1, 1, 12, 1))
    q, k, v = np.random.default_rng(0).standard_normal((3, *shape)).astype(np.float16)
    valid, run_of = ~np.isin(np.arange(12), [0, 1, 7]), np.arange(12) >= 7
    mask = np.where(valid, 0, layers.MASKED).astype(np.float32).reshape(1, 1, 12, 1)
    found = mlprogram.load(path, engine="numpy").predict({"q": q, "k": k, "v": v, "m": mask})["y"]

    expected = torch.nn.functional.scaled_dot_product_attention(
        *(torch.tensor(each).float().mT for each in (q, k, v)),
        attn_mask=torch.tensor((run_of[:, None] == run_of) & valid),
        scale=1,
    )
    np.testing.assert_allclose(found, expected.mT, atol=2e-3)


class TestLargeResidual:
    CODES = random_codes(32, masked=0.5)

    @pytest.fixture
    def planted(self, checkpoint, tmp_path):
        def plant(tensors):
            tensors["llm.embed_tokens.weight"][TEXT[0], 3] = 1.3e4
            tensors["audio_embeddings.weight"][: MASK // 2, 3] = 1.3e4  # in target frames too

        folder = shutil.copytree(checkpoint, tmp_path / "checkpoint")
        change_tensors(folder, plant)
        return folder

    def save(self, planted, tmp_path):
        function = step.Step(Config.read(planted), Tensors(planted), PlainRecipe(16)).function(
            SMALL
        )
        save_package(tmp_path / "step.mlpackage", function, optimize=False)
        return tmp_path / "step.mlpackage"

    def test_the_scaled_norm_takes_it(self, planted, tmp_path):
        package = self.save(planted, tmp_path)
        outputs, trace = run(package, "numpy-fp16", self.CODES)
        assert max(peak.value for peak in trace.peaks if peak.type == "add") >= 1.29e4
        assert not trace.faults
        assert not rules(mlprogram.lint(package, neural_engine=True))
        expected = Model(planted).log_probabilities(TEXT, None, self.CODES)
        np.testing.assert_allclose(outputs["scores"][0], expected.max(-1), atol=0.05)

    def test_the_plain_norm_overflows(self, planted, tmp_path, monkeypatch):
        def plain(x, weight, eps, axis):
            return x * op("rsqrt", x=(x * x).mean(axis) + eps, epsilon=x.like(0)) * weight

        monkeypatch.setattr(layers, "rms_norm", plain)
        package = self.save(planted, tmp_path)
        assert "fp16-overflow" in rules(run(package, "numpy-fp16", self.CODES)[1].faults)
        assert "fp16-unscaled-norm" in rules(mlprogram.lint(package))

    def test_slicing_it_before_the_norm_overflows(self, planted, tmp_path, monkeypatch):
        def sliced_first(self, x, bucket):
            window = self.norm(x[..., bucket.cond :])
            return step.layers.project(window, self.audio_heads).reshape(1, 8, -1, bucket.target)

        monkeypatch.setattr(step.Step, "_guided_logits", sliced_first)
        _, trace = run(self.save(planted, tmp_path), "numpy-fp16", self.CODES)
        assert rules(trace.faults) == {"ane-slice-overflow"}


class TestLargeProjection:
    """One MLP puts a huge value into one channel, as those of trained language models do."""

    CODES = random_codes(32, masked=0.5)

    def planted(self, checkpoint, folder, gain):
        def plant(tensors):
            tensors["llm.layers.0.mlp.up_proj.weight"] *= 100
            tensors["llm.layers.0.mlp.down_proj.weight"][3] *= gain

        change_tensors(shutil.copytree(checkpoint, folder), plant)
        return folder

    def run(self, model, path):
        save_package(path, model.function(SMALL), optimize=False)
        return run(path, "numpy-fp16", self.CODES)

    def test_it_overflows_until_it_alone_is_scaled(self, checkpoint, tmp_path):
        folder = self.planted(checkpoint, tmp_path / "checkpoint", GAIN)
        model = step.Step(Config.read(folder), Tensors(folder), PlainRecipe(16))
        _, trace = self.run(model, tmp_path / "before.mlpackage")
        assert rules(trace.faults) == {"ane-product-overflow"}

        fit_projections(model, SMALL, step_inputs(SMALL, TEXT, None, self.CODES, MASK))
        scaled = [[p.name for p in layer.projections if p.scale != 1] for layer in model.layers]
        assert scaled == [["down_proj"], []]
        _, trace = self.run(model, tmp_path / "after.mlpackage")
        assert not trace.faults
        assert min(peak.headroom for peak in trace.peaks if peak.type == "conv") >= 3
        before, after = (
            run(tmp_path / f"{name}.mlpackage", "numpy", self.CODES)[0]
            for name in ("before", "after")
        )
        np.testing.assert_equal(after, before)  # a power of two changes no digit

    def test_a_build_scales_it_and_names_what_no_scale_can_save(self, checkpoint, tmp_path, caplog):
        folder = self.planted(checkpoint, tmp_path / "checkpoint", 8 * GAIN)
        with caplog.at_level("INFO", "omnivoice_coreml.converter.headroom"):
            build(tmp_path / "bundle", checkpoint=folder, buckets=[32], bits=8)
        assert "Scaling layer 0's down_proj by 1/" in caplog.text
        assert "Layer 0 does not fit fp16" in caplog.text


class TestLogSoftmax:
    """The mask is by far the likeliest value, so every code's probability is 0 in fp16."""

    LOGITS = np.float32([-30, -22, -25, 4]).reshape(1, 1, 4, 1)

    def scores(self, tmp_path, forward):
        package = save_graph(tmp_path / "a.mlpackage", forward, x=self.LOGITS.shape)
        model = mlprogram.load(package, trace=(trace := mlprogram.Trace()))
        score = model.predict({"x": self.LOGITS})["y"].item()
        return score, rules([*trace.faults, *mlprogram.lint(package)])

    def test_spelled_out_it_is_right_and_leaves_the_mask_its_share(self, tmp_path):
        assert self.scores(tmp_path, lambda x: step.best_codes(x)[1]) == (-26, set())

    def test_the_log_of_a_softmax_fails(self, tmp_path):
        def plain(x):
            return op("log", x=op("softmax", x=x, axis=2), epsilon=x.like(0))[:, :, :-1].max(2)

        score, broken = self.scores(tmp_path, plain)
        assert score < -1e4
        assert broken == {"fp16-log-softmax", "fp16-log-of-zero"}
