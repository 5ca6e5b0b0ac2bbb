"""The fp16 engine against outputs that were recorded on an M4 and an M6, and the docs' scores."""

import csv
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
from lint_graphs import Graph, half, mb, tensor

import mlprogram

DOCS = Path(__file__).parents[3] / "docs/check"
CHANNELS = 64


def graph_of(op, weight):
    if op != "conv":
        return Graph(lambda x, y: getattr(mb, op)(x=x, y=y), [tensor(1), tensor(1)])
    weights = np.full((1, CHANNELS, 1, 1), float(weight) == 1, half)
    weights[0, 0] = float(weight)
    return Graph(lambda x: mb.conv(x=x, weight=weights), [tensor(1, CHANNELS, 1, 1)])


def test_the_trace_flags_each_recorded_overflow_and_nothing_else(external_data, tmp_path):
    @cache
    def package(op, weight):
        return graph_of(op, weight).save(tmp_path / f"{op}{weight}.mlpackage")

    text = external_data("device/ane-arithmetic/vectors.tsv").read_text()
    tally = Counter()
    for row in csv.DictReader(text.splitlines(), delimiter="\t"):
        x = np.array(row["x"].split(), np.float64)
        inputs = {"x": x[:1], "y": x[1:]}
        if row["op"] == "conv":
            inputs = {"x": np.pad(x, (0, CHANNELS - len(x))).reshape(1, -1, 1, 1)}
        trace = mlprogram.Trace()
        (y,) = mlprogram.load(package(row["op"], row["w"]), trace=trace).predict(inputs).values()

        overflowed = np.isfinite(x).all() and np.isinf(float(row["ane"]))
        overflow = "ane-product-overflow" if row["op"] == "conv" else "fp16-overflow"
        expected = [overflow] if overflowed else ["ane-hidden-nan"] * int(np.isnan(x).any())
        assert [fault.rule for fault in trace.faults] == expected, row
        same = {u: np.array_equal(y.item(), float(row[u]), equal_nan=True) for u in ("ane", "cpu")}
        tally.update(same | {"all": 1, "overflows": int(overflowed), "clean": int(not expected)})

    page = (DOCS / "lint.md").read_text(encoding="utf-8")
    for figure in (
        "| Overflows that the trace flags | {overflows} of {overflows} |",
        "| False alarms | 0 of {clean} |",
        "| Results equal to the Neural Engine's, bit for bit | {ane} of {all} |",
        "| Results equal to those of Core ML's CPU | {cpu} of {all} |",
    ):
        assert figure.format(**tally) in page
