"""What breaks an app that was written for an older bundle, and what does not."""

import copy
import json
import shutil

import numpy as np
import pytest
from bundle_edits import GONE, LFS_POINTER, load, model_spec, patch, put, rules
from toy_bundle import MODEL, WEIGHTS

from bundle_spec import BundleError, diff, init
from bundle_spec.checks.diff import compare
from bundle_spec.checks.diff.snapshot import Snapshot
from bundle_spec.spec.rules import DIFF


def fixed(*shape, dtype="float16", **more):
    return {"dtype": dtype, "shape": list(shape), **more}


def ranged(low, high):
    return fixed(low, ranges=[[low, high]])


def listed(*lengths):
    return fixed(lengths[0], enumerated=[[length] for length in lengths])


OPEN = {"dtype": "float16"}
SIGNATURES = [
    ("inputs", {"x": fixed(4)}, {"y": fixed(4)}, {"feature-removed", "input-required"}),
    ("inputs", {}, {"x": fixed(4)}, {"input-required"}),
    ("inputs", {}, {"x": fixed(4, optional=True)}, set()),
    ("inputs", {"x": fixed(4, optional=True)}, {"x": fixed(4)}, {"input-required"}),
    ("inputs", {"x": fixed(4)}, {"x": fixed(4, dtype="float32")}, {"dtype-changed"}),
    ("inputs", {"x": fixed(4)}, {"x": fixed(5)}, {"shape-changed"}),
    ("inputs", {"x": fixed(4)}, {"x": fixed(1, 4)}, {"shape-changed"}),
    ("inputs", {"x": fixed(4)}, {"x": ranged(1, 8)}, set()),
    ("inputs", {"x": ranged(1, 8)}, {"x": ranged(1, None)}, set()),
    ("inputs", {"x": ranged(1, 8)}, {"x": ranged(1, 7)}, {"shape-changed"}),
    ("inputs", {"x": ranged(1, 8)}, {"x": ranged(2, 9)}, {"shape-changed"}),
    ("inputs", {"x": ranged(1, 8)}, {"x": listed(1, 8)}, {"shape-changed"}),
    ("inputs", {"x": listed(1, 8)}, {"x": listed(8, 4, 1)}, set()),
    ("inputs", {"x": listed(1, 8)}, {"x": listed(1, 4)}, {"shape-changed"}),
    ("inputs", {"x": OPEN}, {"x": fixed(4)}, {"shape-changed"}),
    (
        "inputs",
        {"x": listed(1, 8), "y": listed(1, 8)},
        {"x": listed(1, 8), "y": listed(8, 1)},
        {"shape-changed"},
    ),
    ("outputs", {"y": fixed(4)}, {}, {"feature-removed"}),
    ("outputs", {}, {"y": fixed(4)}, set()),
    ("outputs", {"y": fixed(4)}, {"y": fixed(5)}, {"shape-changed"}),
    ("outputs", {"y": fixed(4)}, {"y": OPEN}, {"shape-changed"}),
    ("outputs", {"y": OPEN}, {"y": fixed(4)}, set()),
    ("states", {"k": fixed(4)}, {"v": fixed(4)}, {"feature-removed"}),
    ("states", {"k": fixed(4)}, {"k": fixed(8)}, {"shape-changed"}),
    ("states", {}, {"k": fixed(4)}, {"input-required"}),
    ("states", {"k": fixed(4)}, {"k": fixed(4), "v": fixed(4)}, set()),
]


@pytest.mark.parametrize(("kind", "before", "after", "expected"), SIGNATURES)
def test_a_signature_breaks_only_if_an_old_call_would(toy, kind, before, after, expected):
    old = load(toy)
    new = copy.deepcopy(old)
    for manifest, features in ((old, before), (new, after)):
        manifest["graphs"]["decode"]["functions"]["main"][kind] = features
    assert rules(compare(Snapshot(old, toy.joinpath), Snapshot(new, toy.joinpath))) == expected


def respec(change):
    def apply(root):
        with model_spec(root / "head.mlpackage") as spec:
            change(spec)

    return apply


def field(pointer, value, file="bundle.json"):
    return lambda root: put(root, pointer, value, file)


def _rename_graph(root):
    put(root, "/graphs", lambda graphs: {f"{name}2": each for name, each in graphs.items()})


def _new_weights(root):
    patch(root / "head.mlpackage" / WEIGHTS, 200, b"\1\2\3\4")


def _swap_ids(root):
    put(root, "/model/vocab", lambda ids: {**ids, "a": ids["b"], "b": ids["a"]}, "tokenizer.json")


def _other_piece(root):
    path = root / "tokenizer.model"
    path.write_bytes(path.read_bytes().replace(b"\n\x01a", b"\n\x01z", 1))


SEEN_IN_FILES = {
    "weights": (_new_weights, None),
    "new file": (lambda root: (root / "more.txt").write_text("x"), None),
    "licence text": (lambda root: (root / "LICENSE").write_text("x"), None),
    "config value": (field("/rate", 0.5, "config.json"), "value-changed"),
    "config key added": (field("/more", 1, "config.json"), None),
    "tokenizer's settings": (field("/version", "9", "tokenizer.json"), "value-changed"),
    "array's values": (lambda root: np.save(root / "rope.npy", np.ones((8, 4), "f")), None),
    "file removed": (lambda root: (root / "embed.bin").unlink(), "file-removed"),
    "model renamed": (
        lambda root: (root / "head.mlpackage").rename(root / "lm.mlpackage"),
        "file-removed",
    ),
    "function removed": (respec(lambda s: s.description.functions.pop()), "function-removed"),
    "default function": (
        respec(lambda s: setattr(s.description, "defaultFunctionName", "t2")),
        "function-removed",
    ),
    "later OS": (respec(lambda s: setattr(s, "specificationVersion", 10)), "os-raised"),
    "config key removed": (field("/rate", GONE, "config.json"), "config-changed"),
    "nested key removed": (field("/voices/0/name", GONE, "config.json"), "config-changed"),
    "config type": (field("/rate", "16k", "config.json"), "config-changed"),
    "ids swapped": (_swap_ids, "tokens-changed"),
    "piece changed": (_other_piece, "tokens-changed"),
    "array's dtype": (lambda root: np.save(root / "rope.npy", np.ones((8, 4))), "sidecar-changed"),
    "array unreadable": (lambda root: (root / "rope.npy").write_text("x"), "not-comparable"),
    "config unreadable": (lambda root: (root / "config.json").write_text("{"), "not-comparable"),
    "model unreadable": (
        lambda root: (root / "head.mlpackage" / MODEL).write_text(LFS_POINTER),
        "not-comparable",
    ),
}
DECLARED = {
    "sidecar's values": (lambda root: patch(root / "embed.bin", 0, b"\1\2\3"), None),
    "probes removed": (lambda root: shutil.rmtree(root / "probes"), None),
    "scales' divisor": (field("/sidecars/embed.bin/scales/divisor", 1), "sidecar-changed"),
    "raw dtype": (field("/sidecars/embed.bin/dtype", "uint8"), "sidecar-changed"),
    "declared OS": (field("/minimum_os/ios", "18.1"), "os-raised"),
    "graph renamed": (_rename_graph, "graph-removed"),
    "variant removed": (field("/variants/fast", GONE), "variant-removed"),
    "variant lost a file": (field("/variants/fast/paths", lambda p: p[:-1]), "variant-removed"),
    "compute units": (field("/graphs/head/compute_units", "all"), "setting-changed"),
}


def check(old, new, rule):
    result = diff(old, new)
    assert rule in rules(result.findings) if rule else result.findings == ()
    assert result.compatible == (rule in (None, "setting-changed", "value-changed"))


@pytest.fixture(scope="module")
def undeclared_toy(toy, tmp_path_factory):
    ignored = shutil.ignore_patterns("bundle.json")
    return shutil.copytree(toy, tmp_path_factory.mktemp("undeclared") / "toy", ignore=ignored)


@pytest.mark.parametrize("name", SEEN_IN_FILES)
def test_a_change_is_judged_alike_with_and_without_manifests(toy, undeclared_toy, bundle, name):
    change, rule = SEEN_IN_FILES[name]
    change(bundle)
    check(toy, bundle, rule)
    (bundle / "bundle.json").unlink()
    check(undeclared_toy, bundle, rule)


@pytest.mark.parametrize("name", DECLARED)
def test_a_change_to_what_is_declared(toy, bundle, name):
    change, rule = DECLARED[name]
    change(bundle)
    check(toy, bundle, rule)


def test_every_rule_has_a_case():
    covered = {rule for _, rule in (SEEN_IN_FILES | DECLARED).values()}
    assert set(DIFF) <= covered.union(*(case[-1] for case in SIGNATURES))


def test_a_changed_file_of_unknown_layout_counts_as_a_break(undeclared_toy, bundle):
    patch(bundle / "embed.bin", 0, b"\1\2\3")
    check(undeclared_toy, bundle, "not-comparable")


def test_the_download_is_the_changed_files_and_the_manifest(cli, toy, bundle):
    assert diff(toy, bundle).download_bytes == 0
    _new_weights(bundle)
    np.save(bundle / "rope.npy", np.ones((8, 4), "f"))
    init(bundle)
    paths = ("bundle.json", f"head.mlpackage/{WEIGHTS}", "rope.npy")
    sizes = [(bundle / path).stat().st_size for path in paths]
    assert json.loads(cli("diff", toy, bundle, "--json").out) == {
        "compatible": True,
        "download_bytes": sum(sizes),
        "variant_download_bytes": {"small": sum(sizes[:2]), "fast": sum(sizes)},
        "findings": [],
    }


def test_a_break_exits_with_1_and_names_a_rename(cli, toy, bundle):
    (bundle / "NOTICE").rename(bundle / "NOTICE.txt")
    init(bundle)
    result = cli("diff", toy, bundle)
    assert (result.code, "its bytes at NOTICE.txt" in result.out) == (1, True)


def test_an_empty_folder_is_not_compatible_with_everything(toy, tmp_path):
    with pytest.raises(BundleError, match="no model"):
        diff(tmp_path, toy)


def test_each_changed_value_is_named_with_what_it_was_and_is(bundle, tmp_path):
    prompt = "Correct the text. " * 20
    old = {"stop": [1, 106], "bos": 2, "cap": None, "prompt": prompt + "Be brief.", "same": 1.0}
    new = {"stop": [1], "bos": 3, "cap": 30, "prompt": prompt + "Be rude.", "same": 1}
    put(bundle, "/more", old, "config.json")
    other = shutil.copytree(bundle, tmp_path / "other")
    put(other, "/more", new, "config.json")
    found = {
        f.where.rpartition("/")[2]: (f.expected, f.found) for f in diff(bundle, other).findings
    }
    assert [text[-10:] for text in found.pop("prompt")] == ['Be brief."', ' Be rude."']
    assert found == {"stop": ("[1, 106]", "[1]"), "bos": ("2", "3"), "cap": ("null", "30")}


def test_a_long_table_that_changed_is_named_in_part_and_counted(bundle):
    put(bundle, "/codes", list(range(1000)), "voices/é.json")
    other = shutil.copytree(bundle, bundle.with_name("other"))
    put(other, "/codes", list(range(1, 1001)), "voices/é.json")
    *named, rest = diff(bundle, other).findings
    assert (len(named), rest.message) == (50, "more values changed: 950")
