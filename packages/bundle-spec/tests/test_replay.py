"""Probes, their replay, and the session that runs them."""

import json
import platform
import shutil
import struct

import numpy as np
import pytest
import toy_bundle
from bundle_edits import GONE, load, patch, put, rules, shorten
from toy_bundle import ROWS, WEIGHTS

import bundle_spec
import mlprogram
from bundle_spec import BundleError, Probe, Session, edit, init, replay, validate
from bundle_spec.internal import Lookup
from bundle_spec.spec.digests import current_replays, is_verified
from mlprogram.engines.base import Model

PROBE = "probes/handover.json"


def portable(root, **options):
    return Session(root, engine="numpy", **options)


@pytest.mark.parametrize("engine", ["auto", "numpy", "numpy-fp16"])
def test_the_probes_pass_on_a_sound_bundle(toy, engine):
    assert replay(Session(toy, engine=engine, max_loaded=1)) == []


def test_the_first_call_and_tensor_that_differ_are_named(cli, bundle):
    patch(bundle / "decode.mlpackage" / WEIGHTS, 128, bytes(1024))
    places = [each.where for each in replay(portable(bundle))]
    assert places == [
        f"{PROBE}#/calls/1/expected/hidden",
        "probes/steps.json#/calls/0/expected/hidden",
    ]
    result = cli("replay", bundle, "--engine", "numpy")
    assert (result.code, "call 1, to decode: hidden differs" in result.out) == (1, True)


def test_a_state_that_is_not_handed_over_shows(bundle):
    put(bundle, "/calls/1/state_from", GONE, PROBE)
    assert [each.where for each in replay(portable(bundle))] == [
        f"{PROBE}#/calls/1/expected/hidden"
    ]


@pytest.mark.parametrize("key", ["min_cosine", "max_error", "min_agreement", "max_kl"])
@pytest.mark.parametrize("wrong", [np.nan, -3.0, "shape"])
def test_each_bound_fails_on_a_wrong_value_a_nan_or_another_shape(bundle, key, wrong):
    inputs = {"hidden": ROWS[:1]}
    right = portable(bundle).model("head").predict(inputs)["logits"]
    expected = right[:, 1:] if wrong == "shape" else right * np.float32(wrong)
    tolerance = {key: 0.999 if key.startswith("min") else 0.001}
    with edit(bundle) as draft:
        probe = Probe("bounds", "")
        probe.call("head", inputs, expected={"logits": (right, tolerance)})
        probe.call("head", inputs, expected={"logits": (expected, tolerance)})
        draft.manifest["probes"] = []
        probe.write(draft)
    (finding,) = replay(portable(bundle))
    assert finding.where == "probes/bounds.json#/calls/1/expected/logits"


def test_a_fault_that_takes_hundreds_of_calls_shows_with_repeats(cli, toy, monkeypatch):
    predict, calls = Model.predict, {}

    def wearing_out(self, inputs, state=None):
        calls[self] = calls.get(self, 0) + 1
        outputs = predict(self, inputs, state)
        worn = self.path.name == "prefill.mlpackage" and calls[self] >= 150
        return {name: value * np.nan for name, value in outputs.items()} if worn else outputs

    monkeypatch.setattr(Model, "predict", wearing_out)
    assert cli("replay", toy, "--engine", "numpy").code == 0
    result = cli("replay", toy, "--engine", "numpy", "--repeat", 200)
    assert (result.code, "in repeat 150" in result.out, "100 of 200" in result.err) == (
        1,
        True,
        True,
    )


def test_a_probe_can_be_read_with_nothing_but_its_offsets(toy):
    entry = load(toy, PROBE)["calls"][1]["inputs"]["x"]
    data = (toy / "probes/handover.bin").read_bytes()
    assert (entry["dtype"], entry["shape"]) == ("float32", [1, 32])
    assert list(struct.unpack_from("<32f", data, entry["offset"])) == ROWS[3].tolist()


def test_a_record_has_engine_os_chip_and_result_and_replaces_its_like(cli, bundle):
    for flags in (["--repeat", 2], ["--compute-units", "head=all"], ["--repeat", 3]):
        assert cli("replay", bundle, "--engine", "numpy", "--record", *flags).code == 0
    other, last = load(bundle)["replays"]
    assert other["compute_units"] == {"prefill": "cpuOnly", "decode": "cpuOnly", "head": "all"}
    assert (last["engine"], last["repeats"], last["passed"]) == ("numpy", 3, True)
    assert last["chip"]
    assert last["os"].startswith((platform.system(), "macOS"))
    assert "Replayed: passed on numpy" in cli("inspect", bundle).out


def test_a_record_is_refused_for_files_other_than_the_listed(cli, bundle):
    patch(bundle / "head.mlpackage" / WEIGHTS, 128, b"\1")
    result = cli("replay", bundle, "--engine", "numpy", "--record")
    assert (result.code, "[file-hash]" in result.err, "replays" in load(bundle)) == (2, True, False)
    assert "needs a folder" in cli("replay", "owner/toy", "--record").err


def test_the_report_has_the_figures_and_the_json_the_same(cli, bundle, tmp_path):
    put(bundle, "/name", "<script>toy")
    page = tmp_path / "report.html"
    result = cli("replay", bundle, "--report", page, "--json")
    comparisons = json.loads(result.out)["comparisons"]
    assert (result.code, len(comparisons), comparisons[0]["engine"]) == (0, 5, "numpy-fp16")
    assert f"{comparisons[0]['figures']['max_error']['value']:.7g}" in page.read_text("utf-8")
    assert "<script>toy" not in page.read_text("utf-8")


def test_a_fault_of_the_neural_engine_fails_a_run_whose_outputs_match(cli, bundle):
    weights = toy_bundle.HEAD.astype(np.float32)
    row = np.sign(weights[:1]) * 40_000 / np.abs(weights[0]).sum()  # a product past 32,768
    with edit(bundle) as draft:
        probe = Probe("large", "")
        expected = {"logits": (row @ weights.T, {"min_cosine": 0.999})}
        probe.call("head", {"hidden": row}, expected=expected)
        probe.write(draft)
    result = cli("replay", bundle, "--engine", "numpy-fp16", "--compute-units", "all", "--json")
    report = json.loads(result.out)
    assert (result.code, report["findings"], bool(report["faults"])) == (1, [], True)


@pytest.fixture
def looked_up(bundle):
    """With one probe, whose input is rows 3 and 9 of the table."""
    table = np.fromfile(bundle / "embed.bin", np.int8).reshape(16, 32)
    rows = table[[3, 9]] * (
        np.fromfile(bundle / "scales.bin", "f2")[[3, 9], None] / np.float32(127)
    )
    probe = Probe("rows", "")
    expected = {"logits": (rows @ toy_bundle.HEAD.T, toy_bundle.CLOSE)}
    probe.call(
        "head", {"hidden": Lookup(rows, "embed.bin", [3, 9])}, function="t2", expected=expected
    )
    with edit(bundle) as draft:
        draft.manifest["probes"] = []
        probe.write(draft)
    return bundle


@pytest.mark.parametrize(
    "spoil",
    [
        lambda root: patch(root / "embed.bin", 9 * 32 + 31, b"\x80"),
        lambda root: patch(root / "scales.bin", 2 * 9, b"\x00\x40"),
        lambda root: put(root, "/sidecars/embed.bin/scales/divisor", 128),
    ],
)
def test_a_sidecar_must_still_give_the_recorded_input(cli, looked_up, spoil):
    assert cli("replay", looked_up, "--engine", "numpy", "--record").code == 0
    spoil(looked_up)
    manifest = init(looked_up)
    assert not is_verified(manifest)
    assert len(current_replays(manifest)) == (
        manifest["sidecars"]["embed.bin"]["scales"]["divisor"] == 128
    )
    result = cli("replay", looked_up, "--engine", "numpy")
    assert (result.code, "of embed.bin no longer gives the hidden" in result.out) == (1, True)


@pytest.mark.parametrize(
    ("probe", "pointer", "value"),
    [
        ("rows", "/calls/0/inputs/hidden/lookup/rows", [3, 16]),
        ("rows", "/calls/0/inputs/hidden/lookup/rows", [3]),
        ("rows", "/calls/0/inputs/hidden/lookup/sidecar", "config.json"),
        ("steps", "/calls/0/writes", {"other": {"axis": 0, "start": 0, "end": 1}}),
        ("steps", "/calls/0/writes", {"cache": {"axis": 2, "start": 0, "end": 1}}),
        ("steps", "/calls/0/writes", {"cache": {"axis": 0, "start": 0, "end": 2}}),
    ],
)
def test_a_lookup_or_a_write_that_cannot_be_is_named(cli, looked_up, probe, pointer, value):
    put(looked_up, "/probes", [path := f"probes/{probe}.json"])
    put(looked_up, pointer, value, path)
    assert "probe-call" in rules(validate(looked_up))
    assert cli("replay", looked_up).code == 2


@pytest.mark.parametrize(
    ("devices", "listed", "words"),
    [
        (["CPU", "GPU", "NeuralEngine"], ["cpu", "gpu", "neural_engine"], ""),
        (["GPU", "CPU"], ["cpu", "gpu"], ", with no Neural Engine"),
        (["unknown before macOS 14"], ["cpu"], ", with no Neural Engine or GPU"),
    ],
)
def test_a_record_has_the_devices_of_the_machine(cli, bundle, fake_mac, devices, listed, words):
    fake_mac.devices = devices
    result = cli("replay", bundle, "--record", "--compute-units", "all")
    (run,) = load(bundle)["replays"]  # and on a Mac nothing is emulated
    assert (run["engine"], run["devices"]) == ("coreml", listed)
    assert f"{run['os']}{words})" in result.out
    assert f"{run['os']}{words})" in cli("inspect", bundle).out


def test_a_record_of_spec_1_0_counts_until_init_sees_the_config_change(bundle):
    put(bundle, "/verification/config", GONE)
    assert is_verified(init(bundle))
    assert "config" not in load(bundle)["verification"]
    put(bundle, "/rate", 8000, "config.json")
    assert not is_verified(init(bundle))
    assert [(each.rule, each.where) for each in validate(bundle)] == [
        ("verification-stale", "config.json")
    ]


def test_no_probes_is_not_a_pass(cli, bundle):
    put(bundle, "/probes", [])
    assert cli("replay", bundle).code == 2


def test_a_damaged_probe_is_a_clear_error(cli, bundle):
    shorten(bundle / "probes/steps.bin", 4)
    result = cli("replay", bundle)
    assert (result.code, "steps.bin: expected" in result.err) == (2, True)


def test_a_session_loads_lazily_and_keeps_the_last_used(toy, monkeypatch):
    load_model, loaded = mlprogram.load, []
    monkeypatch.setattr(mlprogram, "load", lambda *a: loaded.append(a[1]) or load_model(*a))
    session = portable(toy, max_loaded=2)
    assert loaded == []
    for graph, function in [("head", None), ("head", "t2"), ("head", "t1"), ("decode", None)] * 2:
        session.model(graph, function)
    assert loaded == ["t1", "t2", "main", "t2", "main"]
    session.release("head")
    session.model("decode")
    session.model("head")
    assert loaded[5:] == ["t1"]


def test_compute_units_go_by_role_then_for_all_then_as_declared(toy):
    def units(choice):
        session = Session(toy, compute_units=choice)
        return session.compute_units("head"), session.compute_units("decode")

    assert units(None) == ("cpuOnly", "cpuOnly")
    assert units("all") == ("all", "all")
    assert units({"head": "all"}) == ("all", "cpuOnly")
    assert units({"head": "all", "*": "cpuAndGPU"}) == ("all", "cpuAndGPU")
    with pytest.raises(BundleError, match="no graph has the role 'tail'"):
        units({"tail": "all"})


def test_core_ml_gets_the_compiled_model_and_other_engines_the_package(bundle):
    toy_bundle.add_compiled(bundle)
    assert Session(bundle, engine="coreml").model_path("decode").suffix == ".mlmodelc"
    assert portable(bundle).model_path("decode").suffix == ".mlpackage"
    shutil.rmtree(bundle / "decode.mlmodelc")
    assert Session(bundle, engine="coreml").model_path("decode").suffix == ".mlpackage"


def test_a_session_names_what_it_cannot_give(bundle):
    shorten(bundle / "embed.bin", 1)
    session = portable(bundle)
    with pytest.raises(BundleError, match=r"embed\.bin: cannot be read as a sidecar"):
        session.sidecar("embed.bin")
    with pytest.raises(BundleError, match=r"no graph 'tail'\. It has: prefill, decode, head"):
        session.model("tail")
    with pytest.raises(BundleError, match="no link hands a state from decode to head"):
        session.hand_over("decode", None, "head", None)


def test_a_stand_in_says_so_when_it_runs(cli, bundle):
    put(bundle, "/stand_in", True)
    assert "is a stand-in" in cli("replay", bundle, "--engine", "numpy").err


def test_a_lost_probe_is_not_taken_for_one_that_a_variant_leaves_out(bundle):
    manifest = bundle_spec.Session(bundle).manifest
    assert manifest["variants"]
    (bundle / manifest["probes"][0]).unlink()
    with pytest.raises(mlprogram.Error, match=manifest["probes"][0]):
        bundle_spec.replay(bundle_spec.Session(bundle, engine="numpy"))
