"""A failed `verify` names the part whose compression is at fault, and its cure works."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from zenz_support import write_random_checkpoint

import zenz_coreml


def with_outliers(random, folder, name):
    """An unread row takes up most of this matrix's palette."""
    shutil.copytree(random.checkpoint, folder)
    tensors = load_file(folder / "model.safetensors")
    spikes = torch.linspace(-3e4, 3e4, 480).reshape(20, 24)
    if name == "wpe":  # positions past the sample
        tensors["transformer.wpe.weight"][100:120] = spikes
    else:  # outputs of hidden units that never fire
        tensors["transformer.h.0.mlp.c_fc.bias"][:20] = -100
        tensors["transformer.h.0.mlp.c_proj.weight"][:20] = spikes
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def verified(checkpoint, out, **options):
    zenz_coreml.build(out, checkpoint=checkpoint, context=128, **options)
    return zenz_coreml.verify(out, positions=96, engine="numpy")


@pytest.mark.parametrize(
    ("name", "rule", "option", "value"),
    [("wpe", "verify-head", "head", "fp16"), ("mlp", "verify-layers", "only", "stateless-fp16")],
)
def test_the_part_is_named_and_the_cure_works(random, tmp_path, name, rule, option, value):
    checkpoint, options = with_outliers(random, tmp_path / "c", name), {"only": "stateless-8bit"}
    result = verified(checkpoint, tmp_path / "bundle", **options)
    (finding,) = result.findings
    assert (result.passed, finding.rule) == (False, rule)
    assert f"--{option} {value}" in finding.cure
    assert verified(checkpoint, tmp_path / "cured", **options | {option: value}).passed


def test_other_weights_are_not_laid_to_compression(random, tmp_path):
    write_random_checkpoint(other := tmp_path / "other", seed=1)
    result = zenz_coreml.verify(random.bundle, checkpoint=other, positions=40, record=False)
    assert [finding.rule for finding in result.findings] == ["verify-graph"] * 4


def test_the_bundle_records_each_matrix(random):
    record = json.loads((random.bundle / "compression.json").read_bytes())
    matrices = {n: p for n, p in random.model.transformer.named_parameters() if p.ndim == 2}
    assert record["weights"].keys() == matrices.keys()
    name = "h.0.mlp.c_fc.weight"
    assert record["weights"][name] == {"form": "pal8", "bytes": matrices[name].numel() + 2 * 256}
