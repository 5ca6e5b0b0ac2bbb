"""A seeded sample of Apple's op tests, through the command that runs them all."""

import pickle
import re
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from compiled_checks import bits, write_unchecked

import mlprogram
from mlprogram import ops
from mlprogram.writer.model import write_compiled

HARNESS = Path(__file__).parents[1] / "conformance"
PAGE = Path(__file__).parents[3] / "docs/reference/ops.md"


def conformance(cache, *options):
    command = [sys.executable, HARNESS, "--cache", cache, "--sample", "1", *options]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conformance")
    page = folder / "page.md"
    page.write_bytes(PAGE.read_bytes())
    return folder / "cache", page, conformance(folder / "cache", "--write", page)


def test_the_sample_passes_at_every_opset_but_for_known_causes(sample):
    *_, result = sample
    assert result.returncode == 0, result.stdout + result.stderr
    passed, compared = map(int, re.search(r"\*\*(\d+) of (\d+)", result.stdout).groups())
    assert compared > 450
    assert passed / compared > 0.96
    assert re.findall(r"^\| iOS(\d+) ", result.stdout, re.M) == ["15", "16", "17", "18", "26"]


def test_the_native_engine_passes_as_many(sample):
    cache, _, reference = sample
    result = conformance(cache, "--engine", "native")
    assert result.returncode == 0, result.stdout + result.stderr
    counts = {re.search(r"\*\*\d+ of \d+", each.stdout)[0] for each in (reference, result)}
    assert len(counts) == 1


def test_the_op_table_in_the_docs_lists_every_op(sample):
    _, page, _ = sample
    committed, fresh = (
        re.findall(r"^\| ([a-z ]+) \| `(\w+)` \|", each.read_text(encoding="utf-8"), re.M)
        for each in (PAGE, page)
    )
    assert committed == fresh
    assert {name for _, name in committed} > ops.HANDLERS.keys()


def test_a_wrong_answer_fails_the_run(sample, monkeypatch):
    cache, *_ = sample
    assert conformance(cache, "--only", "iOS14/test_pool").returncode == 0
    monkeypatch.syspath_prepend(HARNESS)
    for path in cache.glob("*.pickle"):
        record = pickle.loads(path.read_bytes())
        if "TestMaxPool" in getattr(record, "test", "") and record.precision == "fp32":
            for comparison in record.comparisons:
                comparison.inputs["x"] += 0.001
            path.write_bytes(pickle.dumps(record))
    result = conformance(cache, "--only", "iOS14/test_pool")
    assert result.returncode == 1
    assert re.search(r"Unexplained\. \| `TestMaxPool`", result.stdout)


def test_a_record_that_was_cut_off_is_made_again(tmp_path):
    first = conformance(tmp_path, "--only", "iOS14/test_pool")
    cut = max(tmp_path.glob("*.pickle"), key=lambda path: path.stat().st_size)
    cut.write_bytes(cut.read_bytes()[:100])
    again = conformance(tmp_path, "--only", "iOS14/test_pool")
    assert (again.returncode, again.stdout) == (0, first.stdout)


def test_each_package_of_the_sample_gives_the_same_bits_compiled(sample, tmp_path, monkeypatch):
    """The portable compiler refuses iOS 26. That is written all the same, to test the reader."""
    cache, *_ = sample
    monkeypatch.syspath_prepend(HARNESS)
    calls = defaultdict(list)
    for path in sorted(cache.glob("*.pickle")):
        for comparison in getattr(pickle.loads(path.read_bytes()), "comparisons", ()):
            calls[cache / comparison.package].append(comparison.inputs)

    counts = Counter()
    for index, (package, inputs) in enumerate(calls.items()):
        try:
            expected = bits(mlprogram.load(package, engine="numpy"), inputs)
        except mlprogram.Error:  # such as a test of a refusal
            counts["does not run"] += 1
            continue
        is_ios_26 = mlprogram.describe(package).specification_version == 10
        compiled = tmp_path / f"{index}.mlmodelc"
        (write_unchecked if is_ios_26 else write_compiled)(package, compiled)
        assert bits(mlprogram.load(compiled, engine="numpy"), inputs) == expected, package
        counts["same"] += 1
    assert counts["same"] > 600
    assert counts["does not run"] <= 2
