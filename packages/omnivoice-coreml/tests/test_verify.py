import json
import shutil

import numpy as np
import pytest
from omnivoice_support import change_json, change_tensors

import bundle_spec
from omnivoice_coreml import verify
from omnivoice_coreml.cli import app


def verdicts(result):
    return {comparison["subject"]: comparison["passed"] for comparison in result.comparisons}


def test_it_passes_records_and_leaves_probes_that_replay_in_fp16(copy, run_cli):
    result = run_cli(app, "verify", copy, "--engine", "numpy", "--steps", 2, "--json")
    assert result.code == 0
    assert [each["subject"] for each in json.loads(result.out)["comparisons"]] == [
        "step",
        "decoder",
        "tokenizer",
    ]
    session = bundle_spec.Session(copy, engine="numpy-fp16")
    assert session.manifest["verification"]["digest"] == session.digest
    assert session.manifest["probes"] == ["probes/decoder.json", "probes/step.json"]
    assert not bundle_spec.replay(session)
    assert not [f for f in bundle_spec.validate(copy) if f.severity == "error"]


def test_it_passes_in_fp16_with_no_fault(bundle):
    result = verify(bundle, engine="numpy-fp16", steps=1, record=False)
    assert result.passed
    assert not result.findings


@pytest.mark.parametrize(
    ("folder", "tensor", "failing"),
    [
        (".", "llm.layers.1.self_attn.k_norm.weight", "step"),
        ("audio_tokenizer", "acoustic_decoder.block.3.res_unit2.conv1.bias", "decoder"),
    ],
)
def test_it_fails_if_one_small_tensor_differs(
    bundle, checkpoint, tmp_path, folder, tensor, failing
):
    other = shutil.copytree(checkpoint, tmp_path / "other")
    change_tensors(other / folder, lambda t: t.update({tensor: np.roll(t[tensor], 1)}))
    result = verify(bundle, checkpoint=other, engine="numpy", steps=1, record=False)
    assert not result.passed
    assert [subject for subject, passed in verdicts(result).items() if not passed] == [failing]


def test_a_checkpoint_with_another_vocabulary_is_named(copy, run_cli):
    with bundle_spec.edit(copy) as draft:
        shutil.copy(copy / "omnivoice.json", config := draft.path("omnivoice.json"))
        change_json(config, lambda c: c["special_tokens"].update({"<|denoise|>": 151_669}))
    result = run_cli(app, "verify", copy)
    assert (result.code, "not built from this checkpoint" in result.err) == (2, True)
