"""Folders that somebody else made, or changed by hand."""

import json
import shutil

import pytest
import toy_bundle
from bundle_edits import LFS_POINTER, contents, load, model_spec, patch, put, rules
from lint_graphs import ct, mb
from toy_bundle import MODEL, WEIGHTS

from bundle_spec import init, pull, validate
from bundle_spec.publish.card import update_card

THIRD_PARTY = {
    "apple-add-mlmodelc": {"package-missing"},
    "basic-pitch": set(),
    "dtln-aec-128-part1": set(),
    "rules-apple-not-mlprogram": {"graph-unsupported"},
    "silero-vad-fp16": set(),
    "silero-vad-int8": set(),
    "silero-vad-palette4": set(),
    "silero-vad-palette6": set(),
    "silero-vad-pruned-int8": set(),
    "stateful-mlmodelc-text": {"package-missing", "graph-damaged"},  # only its text was kept
}


@pytest.fixture
def third_party(external_data, tmp_path):
    def copy(name):
        for path, data in contents(external_data(f"packages/{name}")).items():
            (tmp_path / name / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name / path).write_bytes(data)
        return tmp_path / name

    return copy


@pytest.fixture
def undeclared(bundle):
    (bundle / "bundle.json").unlink()
    return bundle


@pytest.mark.parametrize(("name", "expected"), THIRD_PARTY.items())
def test_third_party_folders_get_the_right_result_and_are_not_changed(
    cli, third_party, name, expected
):
    root = third_party(name)
    before = contents(root)
    assert rules(validate(root)) == expected | {"manifest-missing"}
    result = cli("init", root)
    if "graph-unsupported" in expected:
        assert (result.code, "found a model of type textClassifier" in result.err) == (2, True)
    else:
        assert (result.code, rules(validate(root))) == (0, expected)
        assert len(load(root)["graphs"]) == 1
        before["bundle.json"] = (root / "bundle.json").read_bytes()
    assert contents(root) == before


def test_apples_compiled_form_of_other_weights_is_stale(third_party):
    root, other = third_party("silero-vad-palette4"), third_party("silero-vad-palette6")
    shutil.rmtree(root / "unified_palette_4bit.mlmodelc")
    (other / "unified_palette_6bit.mlmodelc").rename(root / "unified_palette_4bit.mlmodelc")
    assert rules(validate(root), "error") == {"compiled-program", "compiled-stale"}
    init(root)
    assert rules(validate(root)) == {"compiled-program", "compiled-stale"}


def test_init_measures_what_the_writer_measured(toy, undeclared):
    made, built = init(undeclared, license="MIT"), load(toy)
    assert made == load(undeclared)
    assert (made["name"], made["minimum_os"]) == ("my bundle", {"ios": "18.0", "macos": "15.0"})
    assert made["licenses"] == [{"id": "MIT", "files": ["LICENSE", "NOTICE"]}]
    assert made["sidecars"] == {"rope.npy": {"dtype": "float32", "shape": [8, 4]}}
    assert made["tokenizers"].keys() == built["tokenizers"].keys()
    for name, graph in built["graphs"].items():
        assert made["graphs"][name] == {
            **graph,
            "compute_units": "all",
            "precision": made["graphs"][name]["precision"],
        }
    assert validate(undeclared) == []


def test_models_pair_up_by_name_and_namesakes_stay_apart(undeclared):
    toy_bundle.write_compiled(undeclared / "decode.mlpackage", undeclared / "ios/decode.mlmodelc")
    shutil.copytree(undeclared / "head.mlpackage", undeclared / "small/head.mlpackage")
    graphs = init(undeclared)["graphs"]
    assert set(graphs) == {"decode", "head", "prefill", "small/head"}
    assert graphs["decode"]["formats"]["mlmodelc"] == "ios/decode.mlmodelc"


def test_init_changes_nothing_that_is_current(toy, bundle):
    init(bundle)
    assert contents(bundle) == contents(toy)


def test_init_refreshes_what_is_measured_and_keeps_what_is_declared(cli, toy, bundle):
    with model_spec(bundle / "prefill.mlpackage") as spec:
        spec.description.input[0].type.multiArrayType.shapeRange.sizeRanges[0].upperBound = 4
    manifest = json.loads(cli("init", bundle, "--version", "1.1.0", "--json").out)
    assert manifest["graphs"]["prefill"]["functions"]["main"]["inputs"]["x"]["ranges"][0] == [1, 4]
    changed = {key for key, value in load(toy).items() if manifest[key] != value}
    assert changed == {"version", "graphs", "files"}
    assert rules(validate(bundle)) == {"dimension-differs", "verification-stale"}


def test_init_does_not_bless_a_stale_model_but_accepts_one_compiled_again(bundle):
    toy_bundle.add_compiled(bundle)
    patch(bundle / "decode.mlpackage" / WEIGHTS, 200, b"\1\2")
    init(bundle)
    assert rules(validate(bundle), "error") == {"compiled-stale"}
    shutil.rmtree(bundle / "decode.mlmodelc")
    toy_bundle.write_compiled(bundle / "decode.mlpackage", bundle / "decode.mlmodelc")
    init(bundle)
    assert rules(validate(bundle), "error") == set()


def test_a_folder_with_no_manifest_is_checked_as_far_as_it_can_be(cli, undeclared):
    result = cli("validate", undeclared)
    assert (result.code, "coreml-bundle init" in result.out) == (0, True)
    (undeclared / "head.mlpackage" / MODEL).write_text(LFS_POINTER)
    (undeclared / "decode.mlpackage" / WEIGHTS).unlink()
    (undeclared / "rope.npy").write_bytes(b"x")
    (undeclared / "config.json").write_text("{")
    expected = {"file-lfs-pointer", "graph-damaged", "sidecar-layout", "file-json"}
    assert rules(validate(undeclared), "error") == expected
    assert (cli("init", undeclared).code, (undeclared / "bundle.json").exists()) == (2, False)


def test_a_lone_model_is_not_taken_for_a_bundle(cli, toy):
    assert "Give the folder it is in" in cli("validate", toy / "head.mlpackage").err


def test_a_folder_with_no_model_is_no_bundle(cli, tmp_path):
    assert rules(validate(tmp_path), "error") == {"graph-none"}
    assert (cli("init", tmp_path).code, list(tmp_path.iterdir())) == (2, [])


@pytest.mark.parametrize(
    ("name", "compression"),
    [
        ("silero-vad-fp16", None),
        ("silero-vad-int8", "int8"),
        ("silero-vad-palette4", "palette4"),
        ("silero-vad-palette6", "palette6"),
    ],
)
def test_other_peoples_models_get_their_precision(third_party, name, compression):
    """Their LSTM is in float32, and the metadata that Apple's compiler wrote says "Mixed" too."""
    (graph,) = init(third_party(name))["graphs"].values()
    assert (graph["precision"], graph.get("compression")) == ("mixed", compression)


def test_the_precision_is_read_again_when_a_model_is_replaced(tmp_path):
    def saved(dtype):
        shutil.rmtree(tmp_path / "m.mlpackage", ignore_errors=True)
        program = mb.program([mb.TensorSpec((1, 4))])(lambda x: mb.exp(x=mb.relu(x=x)))
        ct.convert(program, compute_precision=dtype, skip_model_load=True).save(
            str(tmp_path / "m.mlpackage")
        )
        return init(tmp_path)["graphs"]["m"]["precision"]

    some = ct.transform.FP16ComputePrecision(lambda op: op.op_type == "relu")
    found = [saved(each) for each in (ct.precision.FLOAT16, ct.precision.FLOAT32, some)]
    assert found == ["float16", "float32", "mixed"]


def test_what_init_is_told_of_a_model_goes_on_its_card_and_stays(cli, undeclared):
    told = ["--base-model", "them/original@abc", "--task", "translation", "--language", "en"]
    assert cli("init", undeclared, *told, "--description", "It translates.").code == 0
    card = update_card("", init(undeclared))
    for words in (
        "base_model:\n- them/original\n",
        "pipeline_tag: translation",
        "\nIt translates.",
    ):
        assert words in card


@pytest.mark.parametrize(
    "told", [("--base-model", "original"), ("--task", "Text To Speech"), ("--language", "English")]
)
def test_what_the_hub_would_refuse_is_refused_at_once(cli, undeclared, told):
    result = cli("init", undeclared, *told)
    assert (result.code, f"{told[0]}: expected" in result.err) == (2, True)
    assert not (undeclared / "bundle.json").exists()


def test_what_a_rebuild_would_undo_is_refused(cli, bundle):
    put(bundle, "/tools", {"toy": "1.0"})
    assert "Put a README.md in its folder" in cli("init", bundle, "--task", "translation").err


def test_the_variant_for_apps_follows_the_files_and_a_persons_choice(undeclared):
    toy_bundle.write_compiled(undeclared / "head.mlpackage", undeclared / "head.mlmodelc")
    (undeclared / "notes.md").write_text("Notes.")
    first = set(init(undeclared)["variants"]["app"]["paths"])
    assert {"head.mlmodelc", "decode.mlpackage", "config.json"} <= first
    assert not first & {"head.mlpackage", "notes.md"}

    put(undeclared, "/variants/app/paths", sorted(first - {"rope.npy", "prefill.mlpackage"}))
    (undeclared / "config.json").rename(undeclared / "labels.json")
    second = set(init(undeclared)["variants"]["app"]["paths"])
    assert first ^ second == {"rope.npy", "prefill.mlpackage", "config.json", "labels.json"}
    assert validate(undeclared) == []


def test_a_whole_folder_that_loses_its_other_files_is_no_copy_of_the_variant(
    undeclared, hub, tmp_path
):
    (undeclared / "notes.md").write_text("Notes.")
    init(undeclared)
    hub.add("owner/name", contents(undeclared))
    pull("owner/name", out=tmp_path / "copy", variant="app")
    assert "notes.md" in init(tmp_path / "copy")["files"]
    (undeclared / "notes.md").unlink()
    assert ("notes.md" in init(undeclared)["files"], validate(undeclared)) == (False, [])
