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
    names = ("chart", "llama_cpp", "results", "rows", "suites", "workers", "workspace")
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


def test_the_table_says_that_a_goal_was_missed_and_the_chart_shows_the_ratio(bench):
    results = [judged(bench, [3], [4], 0.7)]
    assert "0.7 missed" in bench.results.table(results)
    texts = list(ElementTree.fromstring(bench.chart.draw(results, "A processor")).itertext())
    assert {"Work / a <peer>", "0.75", "A processor"} <= set(texts)


def test_an_unfair_peer_and_a_failing_side_spoil_only_their_own_rows(bench, tmp_path, monkeypatch):
    (tmp_path / "llama_cpp.py").write_text("llama_print_system_info = lambda: b'CPU : SSE3 = 1 |'")
    monkeypatch.syspath_prepend(tmp_path)
    side, suites = bench.rows.Side, bench.suites
    ours = side("ours", suites.scaling.files, (2,)).job("work")
    peers = {
        "reported": side("more", suites.scaling.files, (3,)),
        "missing": side("llama.cpp", suites.gpt2.llama, ("F16", "decode")),
        "failed": side("broken", suites.scaling.files),
    }
    rows = [bench.rows.Row(name, "", ours, peer.job("work"), None) for name, peer in peers.items()]
    workspace = bench.workspace.Workspace(tmp_path, threads=1, engine="numpy")
    samples = bench.workers.take_samples(rows, workspace, rounds=2)
    results = [bench.results.judge(row, samples, bandwidth=1) for row in rows]
    assert [result.verdict for result in results] == list(peers)
    assert [len(result.ratios) for result in results] == [2, 0, 0]
    assert "missing was not measured: this llama.cpp was built without" in bench.results.table(
        results
    )


@pytest.mark.parametrize(
    ("flags", "built_with", "lacking"),
    [
        ("sse3 avx avx2 fma", "SSE3", "AVX, AVX2, FMA"),
        ("avx2 avx512f avx512_vnni", "AVX2 AVX512_VNNI", "AVX512"),
        ("avx2 avx512f avx512_vnni", "AVX2 AVX512", "AVX512_VNNI"),
        ("asimd asimddp", "NEON", "DOTPROD"),
        ("avx avx2 rdrand", "AVX AVX2 OPENMP", None),
    ],
)
def test_llama_cpp_must_have_all_the_processors_vector_instructions(
    bench, monkeypatch, flags, built_with, lacking
):
    monkeypatch.setattr(bench.llama_cpp, "processor_flags", lambda: set(flags.split()))
    info = "CPU : AVX512 = 0 | " + "".join(f"{name} = 1 | " for name in built_with.split())
    if lacking:
        with pytest.raises(bench.rows.MissingError, match=f"without {lacking}, which"):
            bench.llama_cpp.native_features(info)
    else:
        assert bench.llama_cpp.native_features(info) == built_with.split()


def test_llama_cpp_runs_with_its_fastest_settings_and_the_result_names_them(bench, monkeypatch):
    gpt2, fastest, now = bench.suites.gpt2, bench.llama_cpp.SETTINGS[2], []

    def decoder(library, path, threads, settings):
        now.append(settings)
        return SimpleNamespace(logits=lambda ids, start: np.eye(4), close=lambda: None)

    monkeypatch.setattr(bench.llama_cpp, "load_library", lambda: (None, "built with AVX2"))
    monkeypatch.setattr(bench.llama_cpp, "write_gpt2", lambda workspace, kind: None)
    monkeypatch.setattr(bench.llama_cpp, "LlamaCpp", decoder)
    monkeypatch.setattr(gpt2, "timed", lambda job: (job(), 1 if now[-1] == fastest else 2))
    sample = gpt2.llama(SimpleNamespace(threads=2), "F16", "prefill")["prefill"]()
    sample.measures["peak_mib"] = 1
    (row,) = (row for row in gpt2.ROWS if row.name == "gpt2-prefill-f16")
    runs = {(figure.side, figure.job): [sample] for figure in row.figures}
    result = bench.results.judge(row, bench.workers.Samples(runs), bandwidth=1)
    assert (result.peer, result.peer_setup) == (1, f"built with AVX2; {fastest}")
    assert result.peer_setup in bench.results.table([result])


def test_rows_have_names_of_their_own(bench):
    names = [row.name for suite in bench.suites.SUITES for row in suite]
    assert len(set(names)) == len(names)
