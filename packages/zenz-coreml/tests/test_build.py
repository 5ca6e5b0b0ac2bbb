import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from zenz_support import CONTEXT, copy_of

import bundle_spec
from bundle_spec.spec.manifest import new_manifest
from zenz_coreml.cli import app
from zenz_coreml.converter.tokenizer import read_vocabulary, write_tokenizer


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_the_layout_is_the_published_one(random):
    assert bundle_spec.validate(random.bundle) == []
    manifest = json.loads((random.bundle / "bundle.json").read_text())
    assert {g["formats"]["mlpackage"]: g["compute_units"] for g in manifest["graphs"].values()} == {
        "Artifacts/stateless/zenz-stateless-fp16.mlpackage": "all",
        "Artifacts/stateless/zenz-stateless-8bit.mlpackage": "all",
        "Artifacts/stateful/zenz-stateful-fp16.mlpackage": "cpuAndGPU",
        "Artifacts/stateful/zenz-stateful-8bit.mlpackage": "cpuAndGPU",
    }
    assert manifest["minimum_os"] == {"ios": "18.0", "macos": "15.0"}
    assert "iPhone 15 Pro" in manifest["variants"]["stateful-fp16"]["description"]
    assert {"tokenizer/tokenizer.json", "tokenizer/tokenizer_config.json"} < set(manifest["files"])
    assert not manifest["stand_in"]


def test_the_bundle_states_the_true_end_id_the_mask_rule_and_golden_ids(random):
    assert json.loads((random.checkpoint / "config.json").read_text())["eos_token_id"] == 2
    config = json.loads((random.bundle / "hf_manifest.json").read_text())
    notes = (random.bundle / "docs/stateful-runtime-notes.md").read_text()
    assert config["end_token_id"] == 3
    assert config["artifacts"]["stateful-8bit"]["mask_rule"] in notes
    assert str(config["golden"]["ids"]) in notes
    assert f"| `attention_mask` | input | int32 | [1, 1..{CONTEXT + 1}] |" in notes


def test_another_process_builds_the_same_bytes_without_torch(toy, tmp_path):
    program = (
        "import sys; sys.modules.update(torch=None, transformers=None); import zenz_coreml;"
        "zenz_coreml.build(sys.argv[1], stand_in=True, only='stateful-fp16')"
    )
    run = subprocess.run([sys.executable, "-c", program, tmp_path / "again"], capture_output=True)
    assert (run.returncode, run.stderr) == (0, b"")
    assert contents(tmp_path / "again") == contents(toy)


def edit_config(**changes):
    def edit(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def edit_weights(change):
    def edit(folder):
        weights = load_file(folder / "model.safetensors")
        change(weights)
        save_file(weights, folder / "edited")
        (folder / "edited").replace(folder / "model.safetensors")

    return edit


def cut_off(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_config(model_type="llama"), "another architecture"),
        (edit_config(activation_function="relu"), "activation_function"),
        (edit_config(scale_attn_by_inverse_layer_idx=True), "scale_attn_by_inverse_layer_idx"),
        (edit_config(n_layer=1), "unexpected tensor transformer.h.1."),
        (edit_config(n_layer=3), "lacks the tensor transformer.h.2."),
        (edit_config(n_head=None), "n_head"),
        (edit_config(vocab_size=100), "tokenizer is not this model's"),
        (edit_config(n_positions=64), "--context: expected 2 to 64"),
        (edit_weights(lambda w: w.update({"lm_head.weight": torch.ones(544, 24)})), "lm_head"),
        (cut_off, "model.safetensors: cut off"),
        (lambda folder: (folder / "merges.txt").unlink(), "merges.txt"),
        (lambda folder: (folder / "merges.txt").write_text("a b c"), "tokenizer cannot be read"),
    ],
)
def test_a_bad_checkpoint_is_named_and_the_old_bundle_stays(
    random, toy, run_cli, tmp_path, damage, message
):
    checkpoint, out = copy_of(random.checkpoint, tmp_path), copy_of(toy, tmp_path)
    damage(checkpoint)
    result = run_cli(app, "build", "--checkpoint", checkpoint, "--out", out, "--context", 128)
    assert result.code == 2
    assert message in result.err
    assert contents(out) == contents(toy)


def test_other_saved_forms_of_a_checkpoint_give_the_same_package(random, run_cli, tmp_path):
    """No prefix, a stored head and masks, fp32, and only tokenizer.json."""

    def as_openai_saved_it(weights):
        for name in list(weights):
            weights[name.removeprefix("transformer.")] = weights.pop(name).float()
        weights["lm_head.weight"] = weights["wte.weight"].clone()
        weights["h.0.attn.bias"] = torch.ones(1, 1, 4, 4)

    checkpoint, out = copy_of(random.checkpoint, tmp_path), tmp_path / "出力 folder"
    edit_weights(as_openai_saved_it)(checkpoint)
    (checkpoint / "vocab.json").unlink()
    (checkpoint / "tokenizer.json").write_bytes(
        (random.bundle / "tokenizer/tokenizer.json").read_bytes()
    )
    options = ("--context", CONTEXT, "--only", "stateless-8bit", "--json")
    result = run_cli(app, "build", "--checkpoint", checkpoint, "--out", out, *options)
    assert json.loads(result.out)["graphs"] == ["stateless-8bit"]
    for part in ("Artifacts/stateless/zenz-stateless-8bit.mlpackage", "tokenizer"):
        assert contents(out / part) == contents(random.bundle / part)


@pytest.mark.parametrize("library", ["libmilstoragepython", "libmodelpackage"])
def test_coremltools_without_its_native_libraries_is_named_first(
    run_cli, monkeypatch, tmp_path, library
):
    monkeypatch.setitem(sys.modules, f"coremltools.{library}", None)
    result = run_cli(app, "build", "--checkpoint", tmp_path / "absent", "--out", tmp_path / "out")
    assert result.code == 2
    assert f"without its native library {library}" in result.err
    assert not list(tmp_path.iterdir())


def test_an_unreachable_hub_points_to_the_other_sources(run_cli, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    result = run_cli(app, "build", "--out", tmp_path / "out")
    assert result.code == 2
    assert all(word in result.err for word in ("zenz-v3.1-small", "--checkpoint", "--stand-in"))


def test_a_vocabulary_that_cannot_be_written_is_an_error_of_the_disk(random, tmp_path):
    (tmp_path / "tokenizer/merges.txt").mkdir(parents=True)
    draft = bundle_spec.Draft(tmp_path, new_manifest("test", "1.0.0"))
    with pytest.raises(OSError, match="directory"):
        write_tokenizer(draft, read_vocabulary(random.checkpoint, 10**6))
