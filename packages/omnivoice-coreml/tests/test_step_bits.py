"""`--bits` compresses the step's layers."""

import json
import shutil

import numpy as np
import pytest
from omnivoice_support import build, change_tensors

import bundle_spec
from bundle_spec.spec import read_manifest
from mlprogram.internal import Package
from omnivoice_coreml import verify


@pytest.fixture(scope="module", params=[8, 6])
def compressed(request, checkpoint, tmp_path_factory):
    out = tmp_path_factory.mktemp("bits") / "bundle"
    return build(out, checkpoint=checkpoint, buckets=[32, 64], bits=request.param)


def test_it_is_recorded_and_needs_no_waiver_for_its_size(compressed, bundle):
    record = json.loads((compressed / "compression.json").read_bytes())
    step = read_manifest(compressed)["graphs"]["step"]
    assert {each["form"] for each in record["weights"].values()} == {step["compression"]}
    assert record["bits"] < record["stored_bits"] <= record["bits"] + 1  # small, so scales count
    assert not step.get("waivers")
    assert read_manifest(bundle)["graphs"]["step"]["waivers"]
    assert [f for f in bundle_spec.lint(compressed) if not f.waived and f.severity != "note"] == []

    package = Package(compressed / "step.mlpackage")
    first, second = (
        [
            (op.inputs.get("data") or op.inputs["indices"])[0].key[1].start
            for op in package.function(name).body.ops
            if op.type.startswith("constexpr")
        ]
        for name in package.description.functions
    )
    assert first == second  # the functions share each matrix's bytes
    assert len(first) == len(record["weights"])


def test_it_verifies_in_fp16_and_its_probes_replay(compressed):
    result = verify(compressed, engine="numpy-fp16", steps=1)
    assert (result.passed, result.findings) == (True, ())
    assert not bundle_spec.replay(bundle_spec.Session(compressed, engine="numpy"))


def test_a_wrong_matrix_still_fails_and_names_a_wider_width(compressed, checkpoint, tmp_path):
    other, name = shutil.copytree(checkpoint, tmp_path / "other"), "llm.layers.0.mlp.up_proj.weight"
    change_tensors(other, lambda t: t.update({name: np.roll(t[name], 1)}))
    result = verify(compressed, checkpoint=other, engine="numpy", steps=1, record=False)
    (finding,) = result.findings
    assert (result.passed, finding.rule, finding.where) == (False, "verify-layers", "step")
    is_int8 = read_manifest(compressed)["graphs"]["step"]["compression"] == "int8"
    assert finding.cure.startswith(f"Build with --bits {16 if is_int8 else 8}.")
