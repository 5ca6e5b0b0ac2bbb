"""The lint against Core ML's compute plans as recorded on an M4, and the docs' scores."""

import csv
import json
from collections import Counter
from pathlib import Path

import numpy as np
from lint_graphs import Graph, half, mb, tensor, types

import mlprogram
from mlprogram.analysis.lint import chips
from mlprogram.analysis.lint.registry import CHECKS

DOCS = Path(__file__).parents[3] / "docs/check"
TO_THE_CPU = {"ane-edge-op", *(id for id, check in CHECKS.items() if check.obstacle)}


def inputs_in(argument):
    if isinstance(argument, dict):
        yield from [argument] if "input" in argument else ()
        for each in argument.get("tuple", ()):
            yield from inputs_in(each)


def graph_of(case):
    """The study's one-op model. Its file's SOURCES.txt gives the form of an argument."""
    given = [each for argument in case["args"].values() for each in inputs_in(argument)]

    def build(*variables):
        remaining = iter(variables)

        def operand(argument):
            match argument:
                case {"input": _, "then": _}:
                    return mb.greater(x=next(remaining), y=half(0))
                case {"input": _}:
                    return next(remaining)
                case {"weight": shape}:
                    return np.ones(shape, half)
                case {"const": value, "dtype": dtype}:
                    return np.array(value, dtype.replace("fp", "float"))[()]
                case {"tuple": items}:
                    return [operand(each) for each in items]
            return half(argument) if isinstance(argument, float) else argument

        y = getattr(mb, case["op"])(**{name: operand(a) for name, a in case["args"].items()})
        return mb.cast(x=y, dtype="fp16") if getattr(y, "dtype", None) is types.bool else y

    bodies = (
        lambda a: build(a),
        lambda a, b: build(a, b),
        lambda a, b, c: build(a, b, c),
        lambda a, b, c, d: build(a, b, c, d),
    )
    specs = [tensor(*e["input"], dtype=types.string_to_builtin(e["dtype"])) for e in given]
    return Graph(bodies[len(given) - 1], specs)


def test_the_lint_is_right_on_95_percent_of_the_plans(external_data, tmp_path):
    lines = external_data("device/m4-op-support/cases.jsonl").read_text().splitlines()
    tallies = {"M4": Counter(), None: Counter()}
    for case in map(json.loads, lines):
        path = graph_of(case).save(tmp_path / f"{case['case']}.mlpackage")
        for chip, tally in tallies.items():
            rules = {finding.rule for finding in mlprogram.assess(path, chip=chip).findings}
            tally[case["ane_supported"], not rules & TO_THE_CPU] += 1

    assert tallies["M4"][True, True] + tallies["M4"][False, False] >= 0.95 * len(lines)
    page = (DOCS / "lint.md").read_text(encoding="utf-8")
    for label, tally in zip(("`--chip M4`", "the default"), tallies.values(), strict=True):
        caught, alarms = tally[False, False], tally[True, False]
        assert (
            f"| {label} | {caught + tally[True, True]} of {len(lines)} "
            f"| {caught} of {caught + tally[False, True]} | {alarms} |"
        ) in page


def test_the_m4s_limits_are_those_of_apples_compiler(external_data):
    text = external_data("device/m4-op-support/compiler_limits.tsv").read_text()
    rows = csv.DictReader(text.splitlines(), delimiter="\t")
    limits = chips.limits_of("M4")
    assert {row["what"]: int(row["largest_accepted"]) for row in rows} == {
        "conv kernel width": limits.kernel_width,
        "conv kernel height": limits.kernel_height,
        "max_pool kernel width": chips.MAX_POOL_WIDTH,
        "matmul contraction": limits.contraction,
        "tensor width": limits.width,
        "tensor channels": chips.MAX_CHANNELS,
    }
