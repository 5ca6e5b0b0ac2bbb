"""Commands on compiled models: in a bundle, in somebody's folder, and alone."""

import importlib.metadata
import json
import shutil

import pytest
import toy_bundle
from bundle_edits import load, put, substitute
from bundle_mutations import WEB_PAGE
from tiny_programs import editing

import bundle_spec
from bundle_spec.publish.gates import for_default_branch
from bundle_spec.spec import models
from bundle_spec.spec.digests import is_verified

GRAPHS = ("prefill", "decode", "head")


@pytest.fixture(scope="module")
def original(toy, tmp_path_factory):
    root = tmp_path_factory.mktemp("compiled") / "their models"
    for name in GRAPHS:
        toy_bundle.write_compiled(toy / f"{name}.mlpackage", root / f"{name}.mlmodelc")
    return root


@pytest.fixture
def folder(original, tmp_path):
    """Compiled models and nothing else, as many repositories are."""
    return shutil.copytree(original, tmp_path / original.name)


def lint(cli, target):
    return json.loads(cli("lint", target, "--neural-engine", "--json").out)


def test_a_folder_is_linted_as_its_packages_are_with_or_without_init(toy, folder, cli):
    expected = json.loads(json.dumps(lint(cli, toy)).replace(".mlpackage", ".mlmodelc"))
    assert expected["findings"]
    for _ in range(2):
        found = lint(cli, folder)
        assert found["graphs"] == expected["graphs"]
        assert sorted(found["findings"], key=str) == sorted(expected["findings"], key=str)
        bundle_spec.init(folder)
    assert lint(cli, folder / "head.mlmodelc")["graphs"] == {"head": expected["graphs"]["head"]}


def test_a_lint_that_could_read_nothing_does_not_pass(folder, cli, tmp_path):
    (folder / "steps.mlmodelc/model0").mkdir(parents=True)
    (folder / "steps.mlmodelc/model0/model.mil").touch()
    result = cli("lint", folder)
    assert (result.code, "type pipeline" in result.out) == (0, True)
    for name in GRAPHS:
        shutil.rmtree(folder / f"{name}.mlmodelc")
    result = cli("lint", folder)
    assert (result.code, "type pipeline" in result.err) == (2, True)
    (tmp_path / "empty").mkdir()
    assert cli("lint", tmp_path / "empty").code == 2


def test_inspect_takes_a_folder_or_one_model(toy, folder, cli):
    def inspect(target):
        return json.loads(cli("inspect", target, "--cost", "--json").out)

    expected = inspect(toy)
    assert inspect(folder)["cost"] == expected["cost"]
    for model in (folder / "head.mlmodelc", toy / "head.mlpackage"):
        found = inspect(model)
        assert found["cost"] == {"head": expected["cost"]["head"]}
        functions = found["manifest"]["graphs"]["head"]["functions"]
        assert functions == expected["manifest"]["graphs"]["head"]["functions"]
        sizes = (path.stat().st_size for path in model.rglob("*") if path.is_file())
        assert sum(found["download"].values()) == sum(sizes)
    assert "float16 [1..8, 32]" in cli("inspect", folder / "prefill.mlmodelc").out
    assert not (folder / "bundle.json").exists()


def test_diff_takes_two_models_of_any_name_and_format(toy, folder, cli):
    assert cli("diff", toy / "decode.mlpackage", folder / "decode.mlmodelc").code == 0
    assert cli("diff", folder / "decode.mlmodelc", folder / "prefill.mlmodelc").code == 0
    narrower = bundle_spec.diff(folder / "prefill.mlmodelc", folder / "decode.mlmodelc")
    assert [each.rule for each in narrower.findings] == ["shape-changed"]
    assert "one of each" in cli("diff", folder, folder / "decode.mlmodelc").err
    assert "no such folder" in cli("diff", folder / "a.mlmodelc", folder / "head.mlmodelc").err


def test_a_copy_with_only_compiled_models_is_linted_and_replayed(bundle, folder, cli):
    with bundle_spec.edit(bundle) as draft:
        for name in GRAPHS:
            shutil.copytree(folder / f"{name}.mlmodelc", draft.path(f"{name}.mlmodelc"))
            draft.add_compiled(name, f"{name}.mlmodelc")
    for name in GRAPHS:
        shutil.rmtree(bundle / f"{name}.mlpackage")
    assert bundle_spec.lint(bundle) == []
    for engine in ("numpy", "numpy-fp16"):
        assert cli("replay", bundle, "--engine", engine).code == 0
    substitute(bundle / "decode.mlmodelc/model.mil", "= add(", "= sub(")
    assert cli("replay", bundle, "--engine", "numpy").code == 1


@pytest.mark.parametrize("name", ["coremldata.bin", "model.mil", "weights/weight.bin"])
def test_every_command_names_a_web_page_in_a_files_place(folder, cli, name):
    (folder / "head.mlmodelc" / name).write_text(WEB_PAGE)
    for command, code in (("validate", 1), ("init", 2), ("lint", 2)):
        result = cli(command, folder)
        assert result.code == code
        assert "web page" in result.out + result.err
        assert name in result.out + result.err


def test_a_large_program_with_no_package_is_read_whole(folder, monkeypatch):
    monkeypatch.setattr(models, "MAX_DECODED_BYTES", 0)
    substitute(folder / "decode.mlmodelc/model.mil", "= add(", "= add((")
    assert "graph-damaged" in {each.rule for each in bundle_spec.validate(folder)}


def test_the_portable_compiler_links_weights_and_is_named_in_the_manifest(bundle, cli):
    for _ in range(2):  # the second replaces the first
        result = cli("compile", bundle, "--compiler", "portable")
        assert result.out.split() == [f"{name}.mlmodelc" for name in GRAPHS]
        assert bundle_spec.validate(bundle) == []
    manifest = load(bundle)
    assert is_verified(manifest)
    for name, graph in manifest["graphs"].items():
        assert graph["compiled_by"] == f"mlprogram {importlib.metadata.version('mlprogram')}"
        weights = bundle / f"{name}.mlpackage" / toy_bundle.WEIGHTS
        assert weights.samefile(bundle / f"{name}.mlmodelc/weights/weight.bin")
    assert bundle_spec.init(bundle) == manifest
    shutil.rmtree(bundle / "head.mlmodelc")
    assert "compiled_by" not in bundle_spec.init(bundle)["graphs"]["head"]


def test_a_package_that_it_refuses_leaves_the_bundle_as_it_was(bundle, cli):
    with editing(bundle / "decode.mlpackage") as program:
        program.ops["add"].type = "plus"
    before = sorted(bundle.rglob("*"))
    result = cli("compile", bundle, "--compiler", "portable")
    assert (result.code, "has no op 'plus'" in result.err) == (2, True)
    assert "found one model" in cli("compile", bundle / "head.mlpackage").err
    assert sorted(bundle.rglob("*")) == before


def test_main_needs_core_ml_to_have_run_each_of_those_very_files(bundle, cli, fake_mac):
    def gates():
        return [(each.rule, each.found) for each in for_default_branch(load(bundle), [])]

    assert cli("replay", bundle, "--record").code == 0
    assert gates() == []
    bundle_spec.compile_bundle(bundle, compiler="portable")
    assert cli("replay", bundle, "--record", "--engine", "numpy").code == 0
    assert gates() == [("push-replay", "none for these files")]
    assert cli("replay", bundle, "--record").code == 0
    assert gates() == []

    put(bundle, "/probes", ["probes/steps.json"])
    assert cli("replay", bundle, "--record").code == 0
    assert gates() == [("push-replay", "no probe that ran the portable compiler's prefill")]
