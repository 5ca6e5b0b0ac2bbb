"""`lint`, `compile` and `placement`, and compute units by role. The Mac here is a double."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from device_doubles import FakePlanner, FakeXcode
from lint_cases import stateful, sum_rows, tokens, version
from lint_graphs import Graph, ct, mb, project, tensor, weights
from tiny_programs import MODEL, WEIGHTS

import bundle_spec
import mlprogram
from bundle_spec.cli import app
from bundle_spec.spec.manifest import read_manifest
from bundle_spec.writing.compile import compile_graphs
from coreml_model_kit.jobs import require_compiled
from mlprogram.engines.coreml.compiler import compiled_copy

off_mac = pytest.mark.skipif(
    sys.platform == "darwin", reason="platform: shows what other systems are told"
)


def unfold(x):
    return mb.reshape(x=project(x), shape=[1, -1], name="audio")


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    graphs = {
        "clean": Graph(lambda x: mb.relu(x=project(x), name="y"), functions=([tensor(4, 32)],)),
        "wide": Graph(unfold, [tensor(1000, 32)]),
        "odd_state": stateful(270),
        "too_old": stateful(change=version(8)),
    }
    return {name: graph.save(folder / f"{name}.mlpackage") for name, graph in graphs.items()}


@pytest.fixture
def make_bundle(tmp_path, packages):
    """Prefill is meant for the GPU, and decode for the Neural Engine."""

    def make(prefill="clean", decode="clean", waivers=(), then=lambda draft: None):
        with bundle_spec.create(tmp_path / "my bundle", name="toy", version="1.0.0") as draft:
            for role, package, units, waived in (
                ("prefill", prefill, "cpuAndGPU", ()),
                ("decode", decode, "cpuAndNeuralEngine", waivers),
            ):
                relative = f"{role}/model.mlpackage"
                shutil.copytree(packages[package], draft.path(relative))
                draft.add_graph(role, relative, role=role, compute_units=units, waivers=waived)
            then(draft)
        return tmp_path / "my bundle"

    return make


@pytest.fixture
def xcode(monkeypatch, fake_mac):
    return FakeXcode(monkeypatch, fake_mac)


@pytest.fixture
def planner(monkeypatch, fake_mac):
    return FakePlanner(monkeypatch)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_neural_engine_rules_apply_to_its_graphs_or_on_request(make_bundle):
    bundle = make_bundle("odd_state", "odd_state")
    decode, prefill = (f"{role}/model.mlpackage:main:total" for role in ("decode", "prefill"))
    assert [f.where for f in bundle_spec.lint(bundle)] == [decode]
    assert {f.where for f in bundle_spec.lint(bundle, neural_engine=True)} == {prefill, decode}


def test_lint_fails_on_errors_and_with_strict_on_warnings(make_bundle, run_cli):
    bundle = make_bundle(decode="odd_state")
    result = run_cli(app, "lint", bundle)
    assert result.code == 0
    assert "ane-state-width (5 ops, 100.0%)" in result.out
    assert "prefill" in result.err
    assert run_cli(app, "lint", bundle, "--strict").code == 1
    assert run_cli(app, "lint", make_bundle(prefill="too_old")).code == 1


def test_a_chip_sets_the_limits_and_a_waiver_for_older_ones_is_not_idle(
    make_bundle, packages, run_cli
):
    bundle = make_bundle("odd_state", "wide")
    codes = [run_cli(app, "lint", bundle, "--strict", "--chip", c).code for c in ("M3", "M4", "X")]
    assert codes == [1, 0, 2]
    assert [f.rule for f in bundle_spec.lint(packages["wide"], chip="A15")] == ["ane-axis-limit"]
    waived = make_bundle(decode="wide", waivers=[{"rule": "ane-axis-limit", "reason": "one row"}])
    assert bundle_spec.lint(waived, chip="M4") == []


def test_a_clean_graph_is_promised_nothing(make_bundle, run_cli):
    result = run_cli(app, "lint", make_bundle(), "--strict")
    assert result.code == 0
    assert result.out.count("100.0%  nothing known prevents it") == 2
    assert "runs on" not in result.out


def test_a_waiver_is_printed_with_its_reason_and_passes_strict(make_bundle, run_cli):
    waiver = {"rule": "ane-axis-limit", "tensors": ["audio"], "reason": "the app wants one row"}
    assert run_cli(app, "lint", make_bundle(decode="wide"), "--strict").code == 1
    result = run_cli(app, "lint", make_bundle(decode="wide", waivers=[waiver]), "--strict")
    assert result.code == 0
    assert "waived [ane-axis-limit]" in result.out
    assert "the app wants one row" in result.out


def test_a_waiver_that_waives_nothing_is_pointed_out(make_bundle):
    waivers = [
        {"rule": "ane-axis-limit", "tensors": ["Audio"], "reason": "misspelt"},
        {"rule": "axis-limit", "reason": "no such rule"},
        {"rule": "ane-package-size", "reason": "not broken"},
    ]
    findings = bundle_spec.lint(make_bundle(decode="wide", waivers=waivers))
    assert [(f.rule, f.where.rpartition("/")[2], f.waived) for f in findings] == [
        ("ane-axis-limit", "model.mlpackage:main:audio", None),
        ("waiver-unused", "0", None),
        ("waiver-unknown", "1", None),
        ("waiver-unused", "2", None),
    ]


def test_lint_takes_a_single_package_and_gives_json(packages, run_cli):
    result = run_cli(app, "lint", f"{packages['odd_state']}/", "--neural-engine", "--json")
    report = json.loads(result.out)
    assert (result.code, report["passed"]) == (0, True)
    assert [(f["rule"], f["tensors"]) for f in report["findings"]] == [
        ("ane-state-width", ["total"])
    ]
    assert report["graphs"]["odd_state"]["main"]["share"] == 0
    assert json.loads(run_cli(app, "lint", packages["odd_state"], "--json").out)["findings"] == []


@pytest.mark.parametrize(
    ("given", "broken"),
    [
        *(
            (given, f"decode/model.mlpackage/{part}")
            for given in ("", "decode/model.mlpackage")
            for part in ("", "Manifest.json", "Data", MODEL, WEIGHTS)
        ),
        *(("", part) for part in ("", "bundle.json", "decode")),
    ],
)
@pytest.mark.parametrize("is_circular", [False, True])
def test_a_broken_link_is_named(make_bundle, run_cli, tmp_path, given, broken, is_circular):
    bundle = make_bundle()
    link = bundle / broken
    link.rename(tmp_path / "moved")
    link.symlink_to(target := link.name if is_circular else "../blobs/gone")
    result = run_cli(app, "lint", bundle / given)
    assert result.code != 0
    assert f"{link}: it is a broken link, to {target}." in result.err


def test_a_bundle_that_is_a_broken_link_is_named(run_cli, tmp_path):
    (link := tmp_path / "bundle").symlink_to("gone")
    assert "it is a broken link, to gone." in run_cli(app, "validate", link).err


def test_a_graph_without_its_package_is_not_passed_in_silence(make_bundle, run_cli):
    bundle = make_bundle()
    shutil.rmtree(bundle / "decode")
    assert [finding.rule for finding in bundle_spec.lint(bundle)] == ["lint-skipped"]
    assert run_cli(app, "lint", bundle, "--strict").code == 1


@pytest.mark.parametrize("name", ["absent", "absent.mlpackage", "model.mlmodelc", "."])
def test_lint_refuses_what_is_no_bundle_and_no_package(tmp_path, run_cli, name):
    result = run_cli(app, "lint", tmp_path / name)
    assert (result.code, result.out) == (2, "")
    assert result.err.startswith(f"error: {tmp_path / name}")


@pytest.mark.parametrize(
    ("choice", "prefill", "decode"),
    [
        (None, "CPU_AND_GPU", "CPU_AND_NE"),
        ("cpuOnly", "CPU_ONLY", "CPU_ONLY"),
        ({"prefill": "cpuAndNeuralEngine"}, "CPU_AND_NE", "CPU_AND_NE"),
        ({"*": "all", "decode": "cpuOnly"}, "ALL", "CPU_ONLY"),
    ],
)
def test_each_graph_reaches_core_ml_with_its_own_units(
    make_bundle, fake_mac, choice, prefill, decode
):
    session = bundle_spec.Session(make_bundle(), compute_units=choice)
    session.model("prefill")
    session.model("decode")
    assert [units for units, _ in fake_mac.loads] == [prefill, decode]


@off_mac
@pytest.mark.parametrize("command", [["compile", "--compiler", "apple"], ["placement"]])
def test_off_a_mac_both_say_that_they_need_one(make_bundle, run_cli, command):
    bundle = make_bundle()
    before = contents(bundle)
    result = run_cli(app, *command, bundle)
    assert (result.code, result.out) == (2, "")
    assert "needs macOS" in result.err
    assert contents(bundle) == before


def test_compile_adds_a_compiled_model_to_each_graph(make_bundle, xcode, fake_mac, run_cli):
    bundle = make_bundle()
    digest = bundle_spec.Session(bundle).digest
    result = run_cli(app, "compile", bundle)
    assert sorted(result.out.split()) == ["decode/model.mlmodelc", "prefill/model.mlmodelc"]
    assert xcode.targets == [("ios", "18.0")] * 2
    assert "decode/model.mlmodelc/coremldata.bin" in read_manifest(bundle)["files"]
    assert [f for f in bundle_spec.validate(bundle) if f.severity == "error"] == []

    assert read_manifest(bundle)["graphs"]["decode"]["compiled_by"].startswith("coremlc ")
    weights = bundle / "decode/model.mlmodelc/weights/weight.bin"
    assert weights.samefile(bundle / "decode/model.mlpackage" / WEIGHTS)

    session = bundle_spec.Session(bundle)
    assert session.digest == digest  # so it stays verified
    assert session.model("decode").path == bundle / "decode/model.mlmodelc"


def test_a_later_target_raises_the_minimum_os_and_replaces_the_old(make_bundle, xcode, run_cli):
    bundle = make_bundle(then=compile_graphs)
    result = run_cli(app, "compile", bundle, "--platform", "macos", "--deployment-target", "26")
    assert result.code == 0
    assert xcode.targets == [("ios", "18.0")] * 2 + [("macos", "26.0")] * 2
    assert read_manifest(bundle)["minimum_os"] == {"ios": "18.0", "macos": "26.0"}
    assert [f for f in bundle_spec.validate(bundle) if f.severity == "error"] == []


@pytest.mark.parametrize(
    ("trouble", "target", "message"),
    [
        ({"successes": 1}, "18", "Failed to parse the model specification"),
        ({"installed": False}, "18", "Install Xcode"),
        ({}, "17.4", "needs ios 18.0"),
        ({}, "iOS18", "a version such as 18.0"),
    ],
)
def test_a_compile_that_fails_changes_nothing(
    make_bundle, xcode, run_cli, trouble, target, message
):
    bundle = make_bundle()
    before = contents(bundle)
    vars(xcode).update(trouble)
    result = run_cli(app, "compile", bundle, "--deployment-target", target)
    assert result.code == 2
    assert message in result.err
    assert contents(bundle) == before


@pytest.mark.parametrize(("installed", "compiler"), [(True, "coremlc"), (False, "mlprogram")])
def test_a_build_on_a_mac_compiles_with_xcode_or_without(make_bundle, xcode, installed, compiler):
    xcode.installed = installed
    graphs = read_manifest(make_bundle(then=require_compiled))["graphs"].values()
    assert [graph["compiled_by"].split()[0] for graph in graphs] == [compiler] * 2


def test_a_mac_can_choose_the_portable_compiler(make_bundle, xcode, run_cli):
    assert run_cli(app, "compile", make_bundle(), "--compiler", "portable").code == 0
    assert xcode.targets == []


def test_the_cache_keeps_one_compiled_copy_of_each_package(make_bundle, fake_mac):
    bundle = make_bundle()
    prefill, old = (compiled_copy(bundle / r / "model.mlpackage") for r in ("prefill", "decode"))
    new = compiled_copy(make_bundle(decode="wide") / "decode/model.mlpackage")
    assert new != old
    assert set(new.parent.iterdir()) == {prefill, new}


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"cut")])
@pytest.mark.parametrize("name", ["coremldata.bin", "weights/weight.bin"])
def test_a_damaged_compiled_copy_is_compiled_again(packages, fake_mac, name, damage):
    copy = compiled_copy(packages["clean"])
    (copy / ".DS_Store").touch()
    assert (compiled_copy(packages["clean"]), len(fake_mac.compiled)) == (copy, 1)
    size = (copy / name).stat().st_size
    damage(copy / name)
    again = compiled_copy(packages["clean"])
    assert ((again / name).stat().st_size, len(fake_mac.compiled)) == (size, 2)
    assert list(copy.parent.iterdir()) == [again]


def test_placement_gives_each_functions_cost_by_device(make_bundle, planner, run_cli):
    bundle = make_bundle()
    report = json.loads(run_cli(app, "placement", bundle, "--json").out)
    shares = {(f["graph"], f["function"]): f["placement"]["shares"] for f in report["functions"]}
    assert len(shares) == 4
    assert shares["prefill", "main"] == pytest.approx({"neural_engine": 0, "gpu": 0.9, "cpu": 0.1})
    assert shares["decode", "other0"] == pytest.approx({"neural_engine": 0.9, "gpu": 0, "cpu": 0.1})
    assert report["system"].startswith("macOS 15.5")
    rows = [line.split() for line in run_cli(app, "placement", bundle).out.splitlines()]
    assert [
        "decode",
        "main",
        "cpuAndNeuralEngine",
        "90.0%",
        "0.0%",
        "10.0%",
        "relu",
        "10.0%",
    ] in rows


@pytest.mark.parametrize("is_compiled", [False, True])
def test_each_function_is_planned_as_a_model_that_computes_the_same(
    tmp_path, planner, fake_mac, is_compiled
):
    path = Graph(sum_rows, tokens(1), functions=(tokens(4),)).save(tmp_path / "m.mlpackage")
    path = Path(fake_mac.compile(str(path))) if is_compiled else path
    placements = mlprogram.read_placement(path)
    assert [each.shares["neural_engine"] > 0.5 for each in placements.values()] == [True, True]

    sources = fake_mac.folder.glob("*/source.mlpackage")
    (alone,) = (each for each in sources if len(mlprogram.describe(each).functions) == 1)
    models = mlprogram.load(path, "other0", "numpy"), mlprogram.load(alone, engine="numpy")
    assert models[0].signature == models[1].signature
    first, second = (m.predict({"x": weights(4, 32)}, m.make_state())["y"] for m in models)
    assert first.any()
    assert (first == second).all()
    assert ct.utils.load_spec(str(alone)).description.state[0].name == "total"  # Apple's reader


@pytest.mark.parametrize(
    ("options", "code"),
    [
        (["0.9"], 0),  # prefill is meant for the GPU, and is not held to it
        (["0.91"], 1),
        (["0.5", "--compute-units", "cpuOnly"], 1),
        (["0.9", "--compute-units", "prefill=cpuAndNeuralEngine,decode=cpuAndGPU"], 0),
        (["0.9", "--compute-units", "head=all"], 2),
        (["90"], 2),
        (["nan"], 2),
    ],
)
def test_placement_fails_below_the_least_share(make_bundle, planner, run_cli, options, code):
    assert run_cli(app, "placement", make_bundle(), "--min-ane-share", *options).code == code


def test_placement_without_an_estimate_or_a_plan_does_not_pass(packages, planner, run_cli):
    arguments = ("placement", packages["clean"], "--min-ane-share", "0.1")
    assert run_cli(app, *arguments).code == 0
    planner.estimates = False
    result = run_cli(app, *arguments)
    assert result.code == 1
    assert "no estimate" in result.out
    planner.error = "Failed to build the model execution plan: -14."
    result = run_cli(app, *arguments)
    assert result.code == 2
    assert "-14" in result.err


@pytest.mark.skipif(sys.platform != "darwin", reason="platform: needs Core ML")
def test_a_real_compute_plan_names_the_ops(packages):
    placement = mlprogram.read_placement(packages["wide"], compute_units="cpuOnly")["main"]
    assert ("linear", "cpu") in {(op.type, op.device) for op in placement.ops}
