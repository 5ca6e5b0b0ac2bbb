import json

import numpy as np
import pytest
from moss_support import PARITY, copy, edit_json
from safetensors.numpy import load_file, save_file

import bundle_spec
import moss_tts_coreml
from moss_tts_coreml.cli import app
from moss_tts_coreml.verify import code_figures


def failed(result):
    return {row["subject"] for row in result.comparisons if not row["passed"]}


def test_it_records_figures_and_probes_that_replay(toy, tmp_path, run_cli):
    bundle = copy(toy, tmp_path / "bundle")
    result = run_cli(app, "verify", bundle, "--engine", "numpy-fp16", "--json")
    printed = json.loads(result.out)
    assert (result.code, printed["findings"]) == (0, [])
    cosines = [row["figures"].get("min_cosine") for row in printed["comparisons"]]
    assert [figure["value"] >= PARITY for figure in cosines if figure] == [True] * 4

    session = bundle_spec.Session(bundle, engine="numpy")
    assert session.manifest["verification"]["comparisons"] == printed["comparisons"]
    assert len(session.manifest["probes"]) == 4
    assert bundle_spec.validate(bundle) == []
    assert not bundle_spec.replay(session)


def test_a_window_that_is_one_token_off_fails(toy, toy_sources, tmp_path):
    def widen(config):
        config["encoder_kwargs"][7]["context_duration"] += 1 / 50
        config["decoder_kwargs"][1]["context_duration"] += 1 / 50

    codec = copy(toy_sources.codec, tmp_path / "codec")
    edit_json(codec / "config.json", widen)
    result = moss_tts_coreml.verify(toy, codec=codec, engine="numpy", record=False)
    assert failed(result) == {"CodecEncoder codes", "CodecDecoder audio"}
    assert not result.passed


def test_other_weights_and_a_wrong_gain_fail(toy, toy_sources, tmp_path):
    folder = copy(toy_sources.checkpoint, tmp_path / "tts")
    tensors = load_file(folder / "model.safetensors")
    name = "local_transformer.h.0.attn.c_proj.weight"
    tensors[name] = tensors[name].T.copy()  # as stock GPT-2 stores it
    for name in ("transformer.ln_f.weight", "transformer.ln_f.bias"):
        tensors[name] = tensors[name].astype(np.float32) * 1.1
    save_file(tensors, folder / "model.safetensors")
    result = moss_tts_coreml.verify(toy, checkpoint=folder, frames=1, engine="numpy", record=False)
    assert failed(result) >= {"GlobalDecoder hidden", "LocalDecoder audio_logits"}
    assert "CodecDecoder audio" not in failed(result)


@pytest.mark.parametrize(("found", "worst"), [([1, 2, 3], 0), ([1, 9, 9], 1e-4), ([1, 2, 9], 0.3)])
def test_only_the_first_wrong_code_of_a_frame_is_judged(found, worst):
    figures = code_figures(np.array([found]), np.array([[1, 2, 3]]), np.array([[0.2, 1e-4, 0.3]]))
    assert figures["worst_margin"] == worst
