"""`--bits` compresses the global decoder's layers, and nothing else."""

import json

import bundle_spec
import mlprogram
import moss_tts_coreml
from bundle_spec.spec import read_manifest
from moss_tts_coreml.cli import app


def test_a_compressed_bundle_verifies_and_replays(toy, tmp_path):
    bits, form = 6, "pal6"
    bundle = moss_tts_coreml.build(tmp_path / "bundle", stand_in=True, bits=bits)
    before, after = read_manifest(toy), read_manifest(bundle)
    packages = (path for path in before["files"] if ".mlpackage/" in path)
    changed = {p.partition("/")[0] for p in packages if before["files"][p] != after["files"][p]}
    assert changed == {"GlobalDecoder.mlpackage"}
    assert after["graphs"]["GlobalDecoder"]["compression"] == form

    records = [json.loads((each / "compression.json").read_bytes()) for each in (toy, bundle)]
    assert {each["form"] for each in records[1]["weights"].values()} == {form}
    recorded = [sum(each["bytes"] for each in record["weights"].values()) for record in records]
    costs = [mlprogram.count_cost(each / "GlobalDecoder.mlpackage") for each in (toy, bundle)]
    saved = costs[0]["main"].weight_bytes - costs[1]["main"].weight_bytes
    assert 0 < saved <= recorded[0] - recorded[1]

    result = moss_tts_coreml.verify(bundle, frames=1, engine="numpy-fp16")
    assert (result.passed, result.findings) == (True, ())
    assert result.comparisons[0]["figures"]["snr_db"]["value"] > 24
    assert {finding.severity for finding in bundle_spec.lint(bundle)} == {"note"}
    assert not bundle_spec.replay(bundle_spec.Session(bundle, engine="numpy"))


def test_harmful_rounding_fails_with_its_cure(tmp_path, run_cli, monkeypatch):
    from coreml_model_kit.converter import quantize

    monkeypatch.setattr(
        "coreml_model_kit.converter.compression.rounding.to_integers",
        lambda rows, *_: quantize(rows / 2),
    )
    assert run_cli(app, "build", "--stand-in", "--bits", 8, "--out", tmp_path / "b").code == 0
    result = run_cli(app, "verify", tmp_path / "b", "--frames", 1, "--engine", "numpy")
    assert (result.code, "[verify-layers] GlobalDecoder hidden" in result.out) == (1, True)
    assert "Build with --bits 16" in result.out


def test_another_width_is_refused(tmp_path, run_cli):
    result = run_cli(app, "build", "--stand-in", "--bits", 5, "--out", tmp_path / "b")
    assert (result.code, "expected 4, 6, 8 or 16" in result.err) == (2, True)
