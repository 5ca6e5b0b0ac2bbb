"""`benchmark --record`. The timing is done in this process: `test_commands` has the fresh one."""

import json
import shutil

import pytest

import bundle_spec
import zenz_coreml
from bundle_spec.spec.digests import is_verified
from zenz_coreml import benchmark
from zenz_coreml.cli import app


@pytest.fixture
def bundle(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(benchmark, "in_fresh_process", lambda function, *given: function(*given))
    return shutil.copytree(toy, tmp_path / "bundle")


@pytest.fixture
def record(bundle, run_cli):
    def run(*options):
        command = ("benchmark", bundle, "--runs", 1, "--record", "--json", "--engine", "numpy")
        (timings,) = json.loads(run_cli(app, *command, *options).out)["variants"]
        lines = (bundle / "docs/performance.md").read_text("utf-8").splitlines()
        return timings, [line.split(" | ") for line in lines if line.startswith("| stateful")]

    return run


def test_it_records_what_it_prints_and_the_bundle_stays_verified(bundle, record):
    zenz_coreml.verify(bundle, positions=16, engine="numpy")
    timings, (row,) = record()
    manifest = bundle_spec.Session(bundle).manifest
    weights = f"{manifest['verification']['digest'][:12]} (stand-in)"
    assert row[2:5] == ["numpy", "-", weights]
    assert row[7:9] == [f"{timings[key]:.1f}" for key in ("convert_ms", "keystroke_ms")]
    assert is_verified(manifest)
    assert bundle_spec.validate(bundle) == []


def test_a_second_run_replaces_only_its_own_row_and_keeps_a_persons_notes(bundle, record):
    record()
    _, (_, other) = record("--engine", "native")
    page = bundle / "docs/performance.md"
    page.write_bytes(page.read_bytes().replace(b"\n", b"\r\n") + b"\r\nOn battery.\r\n")
    timings, rows = record()
    assert (rows[0][7], rows[1:]) == (f"{timings['convert_ms']:.1f}", [other])
    assert page.read_bytes().endswith(b"|\r\n\r\nOn battery.\r\n")
    assert not list(bundle.rglob("*.orig"))
    assert bundle_spec.validate(bundle) == []
    assert bundle_spec.Session(bundle).manifest["files"]["docs/performance.md"]["by_hand"]


def test_on_a_mac_each_choice_of_compute_units_has_its_row(fake_mac, record):
    record("--engine", "coreml")
    _, rows = record("--engine", "coreml", "--compute-units", "cpuOnly")
    assert [row[2:4] for row in rows] == [["coreml", "cpuAndGPU"], ["coreml", "cpuOnly"]]
