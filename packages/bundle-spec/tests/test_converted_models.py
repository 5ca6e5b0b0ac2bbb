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


def test_the_converters_own_rms_norm_is_named(tmp_path):
    def norm(_, x):
        return torch.nn.functional.rms_norm(x, [64], eps=1e-5)

    convert(tmp_path / "mine/m.mlpackage", norm, x=torch.randn(2, 64) * 1e-3)
    assert "torch-norm-epsilon" in rules(bundle_spec.lint(tmp_path / "mine"), "warning")


def test_thin_headroom_is_named_and_reported_and_fix_widens_it(tmp_path, cli):
    package, weight = tmp_path / "mine/m.mlpackage", torch.rand(8, 8) + 1
    # The converter folds a scale into the weights, unless something comes between.
    arrays = convert(package, lambda _, x: (x @ weight).relu() / 900, x=torch.full((1, 8), 1800.0))
    bundle_spec.init(package.parent)
    result = cli("verify", package.parent, *arrays, "--report", tmp_path / "r.html")
    assert (result.code, "warning [fp16-thin-headroom]" in result.out) == (0, True)
    assert "Least headroom" in (tmp_path / "r.html").read_text("utf-8")
    assert json.loads(cli("replay", package.parent, "--json").out)["warnings"]

    given, expected, new = arrays[1], arrays[3], tmp_path / "new/m.mlpackage"
    result = cli(
        "fix", package, "--inputs", given, given, "--outputs", expected, expected, "--out", new
    )
    assert (result.code, "times smaller" in result.out) == (0, True), result
    bundle_spec.init(new.parent)
    assert "[fp16-thin-headroom]" not in cli("verify", new.parent, *arrays).out
    assert cli("fix", package, *arrays, "--out", new).code == 2  # it exists now


def test_fix_names_the_op_that_it_cannot_mend(tmp_path, cli):
    package, new = tmp_path / "mine/m.mlpackage", tmp_path / "new.mlpackage"
    arrays = convert(package, lambda _, x: x.exp() / (x.exp() + 5), x=torch.tensor([[1.0, 20]]))
    result = cli("fix", package, *arrays, "--out", new)
    assert (result.code, new.exists()) == (1, False)
    assert all(
        each in result.out for each in ("[fp16-overflow] m.mlpackage:main:", "(exp)", "--fp32")
    )
    result = json.loads(cli("fix", package, *arrays, "--out", new, "--fp32", "--json").out)
    assert (result["passed"], result["changes"][0]["rewrite"]) == (True, "fp32")


@pytest.mark.filterwarnings("ignore:Use .content=:DeprecationWarning")
@pytest.mark.parametrize("layout", ["RGB", "BGR", "G"])
def test_a_model_of_images_is_verified_replayed_and_published(tmp_path, cli, hub, layout):
    ct, root, depth = import_coremltools(), tmp_path / "mine", len(layout)
    torch.manual_seed(0)
    net = torch.nn.Conv2d(depth, 3, 1).requires_grad_(False)
    pixels = np.random.default_rng(0).integers(256, size=(4, 6, depth), dtype=np.uint8)
    planes = (
        torch.tensor(pixels[..., :: -1 if layout == "BGR" else 1].copy()).permute(2, 0, 1)[None]
        / 64
    )
    options = {"inputs": [ct.ImageType("x", planes.shape, 1 / 64, color_layout=layout)]}
    if layout == "BGR":  # an image comes out too
        layers, options["outputs"] = [torch.nn.Hardtanh(0.0, 255.0)], [ct.ImageType("y")]
        net.weight.abs_().mul_(50)
    else:
        layers = [torch.nn.AdaptiveMaxPool2d(1), torch.nn.Flatten(), torch.nn.Softmax(1)]
        options["classifier_config"] = ct.ClassifierConfig(["c", "a", "b"])
    net = torch.nn.Sequential(net, *layers).eval()
    ct.convert(torch.jit.trace(net, planes), **options).save(str(root / "m.mlpackage"))
    result = net(planes)[0]
    expected = {"y": result.permute(1, 2, 0)} if layout == "BGR" else {"classLabel_probs": result}
    np.savez(tmp_path / "out.npz", **expected)
    bundle_spec.init(root)

    def verify(image):
        np.savez(tmp_path / "in.npz", x=image)
        arrays = "--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz"
        return cli("verify", root, *arrays, "--publish")

    assert "expected uint8" in verify(pixels.astype(np.int64)).err
    assert verify(pixels.squeeze() // 9).code == 1
    assert verify(pixels.squeeze()).code == 0
    assert cli("compare", root, root, "--engine", "numpy-fp16").code == 0
    assert bundle_spec.push(root, "owner/m", allow=["push-replay"]).commit
    assert cli("replay", "owner/m").code == 0
