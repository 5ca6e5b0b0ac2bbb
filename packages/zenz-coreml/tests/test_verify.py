import json

import pytest
from zenz_support import copy_of, write_random_checkpoint

import bundle_spec
import zenz_coreml
from coreml_model_kit.converter.graph.state import KVCache
from zenz_coreml.cli import app


def recorded(bundle):
    return json.loads((bundle / "bundle.json").read_text())


def test_all_four_pass_and_their_figures_and_probes_are_recorded(random, run_cli, tmp_path):
    bundle = copy_of(random.bundle, tmp_path)
    result = run_cli(app, "verify", bundle, "--engine", "numpy", "--positions", 400)
    assert result.code == 0
    assert "verified against transformers" in result.out

    rows = {row["subject"]: row for row in recorded(bundle)["verification"]["comparisons"]}
    assert len(rows) == 5
    divergence = {name: rows[f"stateful-{name}"]["figures"]["mean_kl"] for name in ("fp16", "8bit")}
    assert 0 < divergence["fp16"]["value"] < divergence["8bit"]["value"]
    assert len(recorded(bundle)["probes"]) == 4
    assert bundle_spec.validate(bundle) == []
    assert bundle_spec.replay(bundle_spec.Session(bundle, engine="numpy-fp16")) == []


def test_fixed_shapes_pass_in_fp16_on_a_given_text_with_a_report(fixed, tmp_path):
    bundle, text, report = copy_of(fixed, tmp_path), tmp_path / "text.txt", tmp_path / "report.html"
    text.write_text("今日はいい天気ですね。\n" * 4, encoding="cp932")
    result = zenz_coreml.verify(bundle, text=text, encoding="cp932", report=report)
    assert result.passed
    assert result.comparisons[0]["engine"] == "numpy-fp16"
    yours = next(row for row in result.comparisons if row["subject"].startswith("your text"))
    assert yours["figures"]["positions"]["value"] == 44
    assert "stateful-fp16" in report.read_text()
    assert bundle_spec.replay(bundle_spec.Session(bundle)) == []


def test_other_weights_fail_and_leave_no_probes(fixed, run_cli, tmp_path):
    write_random_checkpoint(tmp_path / "other", seed=1)
    bundle = copy_of(fixed, tmp_path)
    result = run_cli(app, "verify", bundle, "--checkpoint", tmp_path / "other", "--positions", 40)
    assert result.code == 1
    assert "FAILED" in result.out
    assert not recorded(bundle)["verification"]["comparisons"][0]["passed"]
    assert "probes" not in recorded(bundle)


def test_a_graph_that_forgets_its_cache_fails(random, monkeypatch, tmp_path):
    update = KVCache.update

    def forgetful(self, layer, k, v):
        return tuple(each * 0 for each in update(self, layer, k, v))

    monkeypatch.setattr(KVCache, "update", forgetful)
    options = {"checkpoint": random.checkpoint, "context": 32, "only": "stateful-fp16"}
    bundle = zenz_coreml.build(tmp_path / "bundle", **options)
    assert not zenz_coreml.verify(bundle, positions=32, engine="numpy").passed


def test_a_changed_file_is_never_recorded_as_verified(fixed, tmp_path):
    bundle = copy_of(fixed, tmp_path)
    with next(bundle.rglob("weight.bin")).open("ab") as file:
        file.write(b"more")
    result = zenz_coreml.verify(bundle)
    assert not result.passed
    assert "weight.bin" in result.findings[0].where
    assert "verification" not in recorded(bundle)


@pytest.mark.hub
def test_trained_gpt2_weights_pass(hub_model, tmp_path):
    checkpoint = hub_model("openai-community/gpt2")
    options = {"checkpoint": checkpoint, "context": 128, "only": "stateful-fp16"}
    bundle = zenz_coreml.build(tmp_path / "gpt2", **options)
    assert json.loads((bundle / "hf_manifest.json").read_text())["end_token_id"] == 50256
    (terms,) = recorded(bundle)["licenses"]
    assert (terms["id"] != "CC-BY-SA-4.0", "LICENSE" in terms["files"]) == (True, True)
    result = zenz_coreml.verify(bundle, positions=256, engine="numpy")
    assert result.passed, result
