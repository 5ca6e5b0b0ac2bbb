"""The lint: each rule and its near misses, grouping, waivers, and the share of multiply-adds."""

import shutil
from contextlib import suppress
from itertools import pairwise
from typing import get_args

import pytest
from hypothesis import given, strategies as st
from lint_cases import ARGMAX, CASES, EMBED, between_products, in_fp32, relu, stateful
from lint_graphs import Graph, mb, project, tensor, types, weights

import mlprogram
from mlprogram import Waiver
from mlprogram.analysis.lint.chips import GENERATIONS
from mlprogram.analysis.lint.registry import CHECKS
from mlprogram.reader.mlpackage.package import Package
from mlprogram.types import Chip


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Saves a graph, once however many tests ask for it."""
    folder, paths = tmp_path_factory.mktemp("lint"), []

    def save(graph):
        path = next((path for each, path in paths if each is graph), None)
        if path is None:
            path = graph.save(folder / str(len(paths)) / "model.mlpackage")
            paths.append((graph, path))
        return path

    return save


def rules(path, **options):
    return [finding.rule for finding in mlprogram.lint(path, **options)]


def cases(side):
    return [
        pytest.param(rule, graph, id=f"{rule}-{index}")
        for rule, graphs in CASES.items()
        for index, graph in enumerate(graphs[side])
    ]


def test_every_rule_has_a_failing_case_and_a_near_miss():
    assert set(CHECKS) == {*CASES, "ane-package-size"}


@pytest.mark.parametrize(("rule", "graph"), cases(0))
def test_a_broken_rule_is_found(saved, rule, graph):
    assert rules(saved(graph), neural_engine=True).count(rule) == 1
    assert (rule in rules(saved(graph))) != rule.startswith("ane-")


@pytest.mark.parametrize(("rule", "graph"), cases(1))
def test_a_near_miss_is_not(saved, rule, graph):
    assert rule not in rules(saved(graph), neural_engine=True)


@pytest.mark.parametrize(("rule", "graph"), [c for c in cases(0) if c.id.startswith("ane-")])
def test_no_chip_is_stricter_than_an_older_one_or_than_the_default(saved, rule, graph):
    chips = [None, *(each.chips[0] for each in GENERATIONS)]
    found = [set(rules(saved(graph), neural_engine=True, chip=chip)) for chip in chips]
    assert all(older >= newer for older, newer in pairwise(found))


@pytest.mark.parametrize(
    ("rule", "index", "last", "first_without"),
    [
        ("ane-chip-dependent-op", 0, "M2", "M3"),  # sin
        ("ane-chip-dependent-op", 1, "A17", "A18"),  # gather
        ("ane-unsupported-op", 0, "M3", "M4"),  # logical_and
        ("ane-conv-kernel", 0, "M3", "M4"),
        ("ane-axis-limit", 0, "M3", "M4"),
    ],
)
def test_a_later_chip_lifts_a_limit(saved, rule, index, last, first_without):
    path = saved(CASES[rule][0][index])
    assert rule in rules(path, chip=last)
    assert rule not in rules(path, chip=first_without)


def test_each_chip_has_one_generation_and_another_is_refused(saved):
    assert sorted(chip for each in GENERATIONS for chip in each.chips) == sorted(get_args(Chip))
    with pytest.raises(mlprogram.InputError, match=r"expected one of M1, .*; found 'M4 Pro'"):
        mlprogram.assess(saved(EMBED), chip="M4 Pro")


def test_only_rules_about_loading_are_errors():
    errors = [id for id, check in CHECKS.items() if check.rule.severity == "error"]
    assert errors
    assert all(id.startswith("load-") for id in errors)


@pytest.mark.parametrize("graph", [EMBED, ARGMAX])
def test_lookups_and_argmax_at_the_edge_are_notes_and_no_obstacle(saved, graph):
    assessment = mlprogram.assess(saved(graph))
    assert [(f.rule, f.severity) for f in assessment.findings] == [("ane-edge-op", "note")]
    assert assessment.functions["main"].share == 1
    assert assessment.functions["main"].obstacles == ()


@pytest.mark.parametrize(("size", "found"), [(10**9, ["ane-package-size"]), (999 * 10**6, [])])
def test_a_package_of_a_gigabyte_is_too_large(saved, tmp_path, size, found):
    path = shutil.copytree(saved(EMBED), tmp_path / "model.mlpackage")
    with next(path.rglob("weight.bin")).open("ab") as file:
        file.truncate(size)  # a hole, which takes no room on disk
    assert rules(path, neural_engine=True) == [*found, "ane-edge-op"]


def three_long_outputs(x):
    return tuple(mb.tile(x=x, reps=[1, 600], name=name) for name in ("a", "b", "c"))


LONG = Graph(three_long_outputs, functions=([tensor(2, 32)],))


def test_repeats_are_grouped_across_ops_and_functions(saved):
    (finding,) = mlprogram.lint(saved(LONG), neural_engine=True)
    assert finding.where == "model.mlpackage:main:a"
    assert (finding.count, finding.tensors) == (3, ("a", "b", "c"))
    assert (finding.found, finding.expected) == ("width or height 19200", "at most 16384")


def test_a_waiver_covers_only_its_rule_and_its_tensors(saved):
    waivers = [
        Waiver(rule="ane-axis-limit", tensors=["b"], reason="copied out by the CPU"),
        Waiver(rule="ane-fp32", reason="another rule"),
    ]
    findings = mlprogram.lint(saved(LONG), neural_engine=True, waivers=waivers)
    assert [(f.tensors, f.waived) for f in findings] == [
        (("a", "c"), None),
        (("b",), "copied out by the CPU"),
    ]


def test_an_outputs_name_stands_for_the_reshapes_and_casts_that_lead_to_it(saved):
    def unfold(x):
        return mb.cast(x=mb.reshape(x=project(x), shape=[1, -1]), dtype="fp32", name="audio")

    assessment = mlprogram.assess(saved(Graph(unfold, [tensor(1000, 32)])))
    assert [f.tensors for f in assessment.findings if f.severity == "warning"] == [("audio",)]
    assert assessment.functions["main"].share == 1


def quarter_in_fp32(x):
    wide = mb.cast(x=project(x, 96), dtype="fp32")  # 32 x 96 multiply-adds in fp16
    cut = mb.slice_by_index(x=wide, begin=[0, 0], end=[1, 32])
    return mb.linear(x=cut, weight=weights(32, 32).astype("float32"), name="head_linear")


def test_the_share_is_of_multiply_adds_and_names_what_holds_the_rest(saved):
    path = saved(Graph(quarter_in_fp32))
    waivers = [Waiver(rule="ane-fp32", reason="a waiver moves no op")]
    eligibility = mlprogram.assess(path, waivers=waivers).functions["main"]
    assert eligibility.share == 0.75
    assert [(o.rule, o.ops, o.share) for o in eligibility.obstacles] == [("ane-fp32", 3, 0.25)]


def test_an_obstacle_between_products_is_named_though_it_holds_none(saved):
    eligibility = mlprogram.assess(saved(between_products(in_fp32))).functions["main"]
    assert eligibility.share == 1
    assert [(o.rule, o.share) for o in eligibility.obstacles] == [("ane-fp32", 0)]


def test_a_limit_on_the_whole_function_holds_all_of_it_unless_waived(saved):
    path = saved(stateful(270))
    waivers = [Waiver(rule="ane-state-width", tensors=["total"], reason="seen to run")]
    assert mlprogram.assess(path).functions["main"].share == 0
    assert mlprogram.assess(path, waivers=waivers).functions["main"].share == 1


def test_findings_come_gravest_first(saved):
    def body(x):
        return mb.add(x=mb.reduce_argmax(x=relu(x)), y=1)

    graph = Graph(body, [tensor(1, 32, dtype=types.fp32)], CASES["load-spec-version"][0][0].change)
    severities = [f.severity for f in mlprogram.lint(saved(graph), neural_engine=True)]
    assert severities == ["error", "warning", "note", "note"]


@given(st.data())
def test_an_op_that_lacks_an_operand_or_has_another_type_is_never_a_crash(saved, data):
    graphs = [CASES[rule][0][0] for rule in ("fp16-unscaled-norm", "ane-conv-stride", "ane-fp32")]
    source = saved(data.draw(st.sampled_from(graphs)))
    package = Package(shutil.copytree(source, source.with_stem("changed"), dirs_exist_ok=True))
    (block,) = package.spec.mlProgram.functions["main"].block_specializations.values()
    op = data.draw(st.sampled_from([op for op in block.operations if op.type != "const"]))
    del op.inputs[data.draw(st.sampled_from(sorted(op.inputs)))]
    op.type = data.draw(
        st.sampled_from([op.type, "conv", "linear", "matmul", "topk", "unheard_of"])
    )
    package.model_file.write_bytes(package.spec.SerializeToString())
    for job in (mlprogram.assess, mlprogram.count_cost):
        with suppress(mlprogram.PackageError):
            assert job(package.path)


@pytest.mark.parametrize(
    ("name", "warnings"),
    [
        ("silero-vad-fp16", {"ane-fp32", "ane-unsupported-op"}),  # an LSTM, in fp32
        ("basic-pitch", {"ane-fp32", "ane-axis-limit"}),
        ("dtln-aec-128-part1", {"ane-fp32", "ane-unsupported-op", "ane-range-shape"}),
    ],
)
def test_packages_that_ship_in_apps_have_no_error(external_data, name, warnings):
    (path,) = external_data(f"packages/{name}").glob("*.mlpackage")
    findings = mlprogram.lint(path, neural_engine=True)
    assert {f.rule for f in findings if f.severity != "note"} == warnings
