"""Packages straight from `ct.convert`, as their authors bring them."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from bundle_edits import load, rules

import bundle_spec
import mlprogram
from bundle_spec.spec.digests import is_verified
from mlprogram.toolchain import import_coremltools

torch = pytest.importorskip("torch")


def convert(path, forward, **inputs):
    ct = import_coremltools()
    traced = torch.jit.trace(
        type("Net", (torch.nn.Module,), {"forward": forward})().eval(), tuple(inputs.values())
    )
    types = [ct.TensorType(name, value.shape) for name, value in inputs.items()]
    ct.convert(traced, inputs=types, outputs=[ct.TensorType("y")]).save(str(path))
    np.savez(given := path.parent.with_name("in.npz"), **inputs)
    np.savez(expected := path.parent.with_name("out.npz"), y=traced(*inputs.values()))
    return "--inputs", given, "--outputs", expected


def test_a_mask_of_the_least_float_is_named_with_its_fix(tmp_path, cli):
    def attend(_, x, mask):
        return torch.softmax(x + (1 - mask) * torch.finfo(torch.float32).min, -1)

    root, x, mask = tmp_path / "mine", torch.randn(1, 4), torch.tensor([[1.0, 1, 1, 0]])
    arrays = convert(root / "m.mlpackage", attend, x=x, mask=mask)
    assert "fp16-infinite-mask" in rules(bundle_spec.lint(root), "warning")
    bundle_spec.init(root)
    result = cli("verify", root, *arrays, "--json")
    fault = next(f for f in json.loads(result.out)["findings"] if f["rule"] == "ane-hidden-nan")
    assert (result.code, "(mul)" in fault["found"], "-1e4" in fault["cure"]) == (1, True, True)
    assert ("verification" in load(root), is_verified(load(root))) == (True, False)


@pytest.mark.filterwarnings("ignore:Use .content=:DeprecationWarning")
def test_a_package_with_no_weights_works_on_disk_and_through_the_hub(tmp_path, cli):
    package = tmp_path / "mine/m.mlpackage"
    arrays = convert(package, lambda _, x: torch.relu(x), x=torch.randn(1, 4))
    assert rules(bundle_spec.validate(package.parent), "error") == set()
    assert (cli("init", package.parent).code, cli("verify", package.parent, *arrays).code) == (0, 0)
    assert bundle_spec.push(package.parent, "owner/m", allow=["push-replay"]).commit
    shutil.rmtree(package.parent)
    bundle_spec.pull("owner/m", out=package.parent)
    assert bundle_spec.validate(package.parent) == []
    for item in load(package, "Manifest.json")["itemInfoEntries"].values():
        assert (package / "Data" / item["path"]).exists()  # or Core ML would refuse it
    assert mlprogram.load(package).predict({"x": -np.ones((1, 4), "f")})["y"].max() == 0


@pytest.mark.parametrize("peak", [0.01, 1, 30, 20_000])
def test_the_manuals_safe_norm_is_exact(peak):
    page = (Path(__file__).parents[3] / "docs/check/README.md").read_text("utf-8")
    exec("\n".join(re.findall(r"^class .*?\n\n\n", page, re.M | re.S)), names := {"torch": torch})
    x = torch.full((1, 40_000), 1e-3, dtype=torch.float64)
    x[0, 0] = peak
    torch.testing.assert_close(names["SafeNorm"]()(x), names["Norm"]()(x), rtol=1e-12, atol=0)
