"""A model that somebody else converted is verified on their own arrays, and then pushed."""

import json
import shutil

import numpy as np
import pytest
from bundle_edits import contents, load, patch, put
from toy_bundle import HEAD, MIX, ROWS, WEIGHTS

import bundle_spec
from bundle_spec.spec.digests import is_verified
from mlprogram.toolchain import import_coremltools

NUMPY = ("--engine", "numpy")


@pytest.fixture
def mine(toy, tmp_path):
    """The toy's packages, as `init` describes them."""
    for name in ("decode", "head"):
        shutil.copytree(toy / f"{name}.mlpackage", tmp_path / f"my model/{name}.mlpackage")
    (tmp_path / "my model/LICENSE").write_text("The terms.")
    (tmp_path / "my model/config.json").write_text('{"stop": [1]}')
    bundle_spec.init(tmp_path / "my model")
    return tmp_path / "my model"


@pytest.fixture
def call(tmp_path):
    def save(name, inputs, outputs):
        np.savez(first := tmp_path / f"{name}.npz", **inputs)
        np.savez(second := tmp_path / f"{name} out.npz", **outputs)
        return "--inputs", first, "--outputs", second

    return save


def step(call, index):
    total = ROWS[: index + 1].sum(0, keepdims=True).astype(np.float64)
    return call(f"step{index}", {"x": ROWS[index : index + 1]}, {"hidden": total @ MIX.T})


def head(call, rows, gain=1):
    return call(f"head {rows}", {"hidden": ROWS[:rows]}, {"logits": gain * ROWS[:rows] @ HEAD.T})


def everything(call):
    return *step(call, 0), *step(call, 1), *head(call, 1), *head(call, 2)


def test_it_is_verified_once_every_function_and_state_is_checked(cli, mine, call):
    def missing(*arguments):
        result = json.loads(cli("verify", mine, *arguments, *NUMPY, "--json").out)
        assert (result["passed"], result["verified"]) == (True, not result["findings"])
        return [each["where"].partition("/graphs/")[2] for each in result["findings"]]

    assert missing(*head(call, 2)) == ["decode/functions/main", "head/functions/t1"]
    assert missing(*step(call, 0), *head(call, 1)) == ["decode/functions/main"]
    assert (cli("verify", mine, *NUMPY).code, "verification" in load(mine)) == (1, False)
    assert missing(*step(call, 0), *step(call, 1), "--name", "steps") == []
    assert bundle_spec.validate(mine) == []


def test_it_can_then_be_pushed_with_no_override(cli, hub, mine, call, fake_mac):
    assert "[push-unverified]" in cli("push", mine, "owner/mine").out
    assert cli("verify", mine, *everything(call), "--reference", "torch | fp32").code == 0
    assert cli("replay", mine, "--record").code == 0
    assert cli("push", mine, "owner/mine").code == 0
    assert b"torch \\| fp32" in hub.repositories["owner/mine"].files("main")["README.md"]


def test_a_change_calls_for_the_probes_again_and_they_decide(cli, mine, call):
    assert cli("verify", mine, *everything(call), *NUMPY).code == 0
    put(mine, "/stop", [2], "config.json")
    assert not is_verified(bundle_spec.init(mine))
    assert (cli("verify", mine, *NUMPY).code, is_verified(load(mine))) == (0, True)
    patch(mine / "head.mlpackage" / WEIGHTS, 128, bytes(512))
    bundle_spec.init(mine)
    assert (cli("verify", mine, *NUMPY).code, is_verified(load(mine))) == (1, False)


def test_outputs_that_differ_fail_and_leave_nothing(cli, mine, call):
    before, louder = contents(mine), head(call, 1, gain=1.2)
    result = cli("verify", mine, *louder, *NUMPY)
    assert (result.code, "max_error" in result.out, contents(mine)) == (1, True, before)
    assert cli("verify", mine, *louder, *NUMPY, "--min-cosine", 0.99).code == 0


def test_a_built_bundles_own_probes_cannot_verify_it_or_be_replaced(cli, bundle, call):
    assert cli("verify", bundle).code == 2
    assert "another probe" in cli("verify", bundle, *head(call, 1), "--name", "Steps").err


@pytest.mark.parametrize(
    ("inputs", "outputs", "flags", "words"),
    [
        ({"y": ROWS[:1]}, {}, (), "no function takes y [1, 32]. decode/main takes x float16"),
        ({"hidden": ROWS[:3]}, {}, (), "no function takes hidden [3, 32]"),
        ({"hidden": ROWS[:1]}, {"arr_0": ROWS}, (), "among logits, found 'arr_0'"),
        ({"hidden": ROWS[:1]}, {"logits": [[np.nan]]}, (), "logits holds NaN"),
        ({"hidden": ROWS[:1]}, {"logits": [[-np.inf]]}, (), "only --max-kl"),
        ({"hidden": ROWS[:1]}, {"logits": ["a"]}, (), "expected numbers"),
        ({"hidden": ROWS[:1]}, {}, (), "no output"),
        ({"hidden": ROWS[:1]}, {}, ("--function", "t3"), "It has: decode/main, head/t1"),
        ({"hidden": ROWS[:1]}, {}, ("--name", "../x"), "--name"),
        ({"hidden": ROWS[:1]}, {}, ("--max-error", "nan"), "finite"),
        ({"hidden": ROWS[:1]}, {}, ("--inputs", "more.npz"), "one for each --inputs"),
    ],
)
def test_bad_arrays_and_options_are_named(cli, mine, call, inputs, outputs, flags, words):
    result = cli("verify", mine, *call("bad", inputs, outputs), *flags, *NUMPY)
    assert (result.code, words in result.err) == (2, True), result


def convert(body, *specs):
    ct = import_coremltools()
    from coremltools.converters.mil import Builder as mb  # noqa: N813
    from coremltools.converters.mil.mil import types

    kinds = (mb.TensorSpec, mb.StateTensorSpec)
    specs = [kind(shape, types.fp16) for kind, shape in zip(kinds, specs, strict=False)]
    program = mb.program(input_specs=specs, opset_version=ct.target.iOS18)(body(mb))
    options = {"compute_precision": ct.precision.FLOAT16, "skip_model_load": True}
    return ct.convert(program, minimum_deployment_target=ct.target.iOS18, **options)


def test_a_norm_that_overflows_only_in_fp16_fails_unless_one_opts_out(cli, call, tmp_path):
    def norm(mb):
        def body(x):
            mean = mb.reduce_mean(x=mb.mul(x=x, y=x), axes=[-1], keep_dims=True)
            return mb.mul(x=mb.real_div(x=x, y=mb.sqrt(x=mean)), y=MIX[0], name="y")

        return body

    convert(norm, (1, 32)).save(str((root := tmp_path / "norm") / "norm.mlpackage"))
    bundle_spec.init(root)
    x = 300 * ROWS[:1]
    arrays = call("loud", {"x": x}, {"y": MIX[0] * x / np.sqrt(np.mean(x * x))})
    assert [cli("verify", root, *arrays, *flags).code for flags in ([], ["--no-fp16"])] == [1, 0]
    result = cli("replay", root)
    assert (result.code, "failed on numpy-fp16" in result.out) == (1, True)
    assert "probe-differs" in [each.rule for each in bundle_spec.replay(bundle_spec.Session(root))]
    assert bundle_spec.replay(bundle_spec.Session(root), fp16=False) == []
    assert [cli("replay", root, *flags).code for flags in (["--no-fp16"], NUMPY)] == [0, 0]


def test_a_fault_of_the_neural_engine_alone_counts_only_where_it_may_run(cli, call, tmp_path):
    def product(mb):
        return lambda x: mb.linear(x=x, weight=np.ones((32, 32), np.float32), name="y")

    convert(product, (1, 32)).save(str((root := tmp_path / "wide") / "wide.mlpackage"))
    bundle_spec.init(root)
    x = np.full((1, 32), 1250, np.float32)  # the sums fit fp16, but not the Neural Engine's
    arrays = call("loud", {"x": x}, {"y": 32 * x})
    assert "ane-product-overflow" in cli("verify", root, *arrays).out
    with bundle_spec.edit(root) as draft:
        draft.manifest["graphs"]["wide"]["compute_units"] = "cpuAndGPU"
    assert cli("verify", root, *arrays).code == 0
    assert cli("replay", root, "--compute-units", "all").code == 1


def test_functions_that_share_a_state_hand_it_over(cli, call, tmp_path):
    def accumulate(mb):
        def body(x, cache):
            total = mb.add(
                x=mb.read_state(input=cache), y=mb.reduce_sum(x=x, axes=[0], keep_dims=True)
            )
            return mb.linear(
                x=mb.coreml_update_state(state=cache, value=total), weight=MIX, name="hidden"
            )

        return body

    ct = import_coremltools()
    merged = ct.utils.MultiFunctionDescriptor()
    for name, rows in (("prefill", 3), ("decode", 1)):
        convert(accumulate, (rows, 32), (1, 32)).save(path := str(tmp_path / f"{name}.mlpackage"))
        merged.add_function(path, "main", name)
    merged.default_function_name = "decode"
    (root := tmp_path / "both").mkdir()
    ct.utils.save_multifunction(merged, str(root / "model.mlpackage"))
    bundle_spec.init(root)
    result = cli("verify", root, *call("prompt", {"x": ROWS[:3]}, {}), *step(call, 3))
    assert (result.code, is_verified(load(root)), bundle_spec.validate(root)) == (0, True, [])
    assert load(root, ".private/probes/prompt.json")["calls"][1]["state_from"] == "model/prefill"
    assert cli("replay", root, *NUMPY).code == 0
