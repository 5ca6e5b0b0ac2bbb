"""The benchmark's bookkeeping. No timing is asserted: the figures here are made up."""

import importlib
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent)
    names = ("chart", "results", "rows", "suites", "workers", "workspace")
    return SimpleNamespace(**{n: importlib.import_module(f"benchmarks.{n}") for n in names})


def judged(bench, ours, theirs, goal):
    sides = [bench.rows.Side(label, print) for label in ("ours", "a <peer>")]
    outputs = np.array([1.0, 2, 3]), np.array([13.0, 12, 11])
    runs = {
        (side, "job"): [
            bench.rows.Sample({"seconds": each, "peak_mib": 10 * each}, output, weight_bytes=6e9)
            for each in seconds
        ]
        for side, seconds, output in zip(sides, (ours, theirs), outputs, strict=True)
    }
    row = bench.rows.Row("row", "Work", *(side.job("job") for side in sides), goal)
    return bench.results.judge(row, bench.workers.Samples(runs), bandwidth=12e9)


@pytest.mark.parametrize(("goal", "verdict"), [(0.5, "met"), (0.4, "missed"), (None, "reported")])
def test_a_ratio_is_the_median_of_each_rounds_own(bench, goal, verdict):
    result = judged(bench, [1, 2, 9], [2, 8, 10], goal)
    assert (result.ratios, result.ratio, result.verdict) == ([0.5, 0.25, 0.9], 0.5, verdict)
    assert (result.ours, result.peer, result.ours_peak_mib, result.peer_peak_mib) == (2, 8, 90, 100)
    assert (result.floor_seconds, result.correlation) == (0.5, pytest.approx(-1))


def test_the_table_and_the_chart_both_say_that_a_goal_was_missed(bench):
    results = [judged(bench, [3], [4], 0.7)]
    assert "0.7 missed" in bench.results.table(results)
    texts = list(ElementTree.fromstring(bench.chart.draw(results)).itertext())
    assert {"Work / a <peer>", "0.75 missed"} <= set(texts)


def test_a_missing_peer_and_a_failing_side_spoil_only_their_own_rows(bench, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    side, suites = bench.rows.Side, bench.suites
    ours = side("ours", suites.scaling.files, (2,)).job("work")
    peers = {
        "reported": side("more", suites.scaling.files, (3,)),
        "missing": side("llama.cpp", suites.gpt2.llama, ("F16",)),
        "failed": side("broken", suites.scaling.files),
    }
    rows = [bench.rows.Row(name, "", ours, peer.job("work"), None) for name, peer in peers.items()]
    workspace = bench.workspace.Workspace(tmp_path, threads=1, engine="numpy")
    samples = bench.workers.take_samples(rows, workspace, rounds=2)
    results = [bench.results.judge(row, samples, bandwidth=1) for row in rows]
    assert [result.verdict for result in results] == list(peers)
    assert [len(result.ratios) for result in results] == [2, 0, 0]
    assert "missing was not measured: put llama-bench" in bench.results.table(results)


def test_rows_have_names_of_their_own(bench):
    names = [row.name for suite in bench.suites.SUITES for row in suite]
    assert len(set(names)) == len(names)
