"""The manual is true: its links lead somewhere, and its examples run."""

import re
import shutil
import sys
from contextlib import chdir
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import soundfile
import typer.main
from compiled_checks import assert_like_apples, assert_same_bits
from device_doubles import FakeXcode
from manual_pages import MODELS, PAGES, PROGRAMS, ROOT, app_of, blocks, commands, flags
from op_caps import CAPS, misfits

import bundle_spec
from coreml_model_kit.runtime.text.plain_text import to_plain_text
from coreml_model_kit.runtime.text.sentences import ABBREVIATIONS
from mlprogram.internal import compile_package, write_compiled
from moss_tts_coreml.runtime.cleanup import clean_up

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))

# The files that the examples speak of.
FILES = {
    "evaluation_items.json": '[{"input": "ハシ", "expected_output": ["橋"]}]',
    "llama3-license.txt": "META LLAMA 3 COMMUNITY LICENSE AGREEMENT\n",
    "letter.txt": "Заче нам столько хлеба?\n",
    "typed.txt": "Заче нам столько хлеба?\n",
    "corrected.txt": "Зачем нам столько хлеба?\n",
}
# These need a download or minutes. Each package's own tests run them, on a smaller scale.
ONLY_PARSED = re.compile(r"benchmark|evaluate dist/(moss|omni)|^train|\blora\b")


def page_of(section, model):
    return ROOT / f"docs/{section}/{model}.md"


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_commands_have_the_subcommands_and_flags_that_are_shown(page):
    for program, *words in commands(page):
        command = typer.main.get_command(app_of(program))
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        assert command.make_context(program, words).args == []


def test_the_flags_in_the_prose_exist():
    ours = set().union(*(flags(typer.main.get_command(app_of(each))) for each in PROGRAMS))
    for page in PAGES:
        prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)
        assert set(re.findall(r"`(--[a-z][a-z\d-]*)", prose)) <= {*ours, "--help"}, page


@each_page
def test_the_tasks_that_are_named_exist(page):
    noxfile = (ROOT / "noxfile.py").read_text()
    tasks = {
        *re.findall(r'(?:(?:@task|@nox.session\(p.*)\ndef |name=")([\w-]+)', noxfile),
        *(f"build-{m}" for m in MODELS),
    }
    assert set(re.findall(r"nox -s ([a-z-]*[a-z])(?![\w<-])", page.read_text("utf-8"))) <= tasks


@pytest.fixture(scope="module", params=MODELS)
def followed(request, tmp_path_factory):
    """A folder in which a model's page was followed from top to bottom, on the stand-in."""
    model, folder = request.param, tmp_path_factory.mktemp("manual")
    for name, text in FILES.items():
        (folder / name).write_text(text, "utf-8")
    soundfile.write(folder / "ana.wav", np.random.default_rng(0).uniform(-0.5, 0.5, 48000), 24000)
    with chdir(folder), mock.patch("omnivoice_coreml.voices.DESIGN_STEPS", 2):
        for program, *words in commands(page_of("models", model)):
            if not ONLY_PARSED.search(" ".join(words)):
                extra = {"build": ["--stand-in"], "verify": ["--engine", "numpy"]}.get(words[0], [])
                with pytest.raises(SystemExit) as stop:
                    app_of(program)([*words, *extra])
                assert stop.value.code == 0, words
    return folder / "dist" / model


def test_a_models_python_examples_run(followed):
    examples = blocks(page_of("models", followed.name), "python")
    assert examples
    with chdir(followed.parent.parent):
        exec("\n".join(examples), {})


def test_a_models_pages_have_each_build_option_and_each_tensor(followed):
    page = page_of("models", followed.name).read_text("utf-8")
    build = typer.main.get_command(app_of(f"{followed.name}-coreml")).commands["build"]
    options = set(
        re.findall(
            r"^\| `(--[a-z-]+)", page.partition("| `build` option")[2].partition("\n\n")[0], re.M
        )
    )
    assert options == flags(build) - {"--out", "--bundle-version", "--json"}
    page = page_of("app", followed.name).read_text("utf-8")
    for graph in bundle_spec.Session(followed).manifest["graphs"].values():
        for function in graph["functions"].values():
            # MOSS's app never names a state, so its page does not either.
            states = () if followed.name == "moss-tts" else function["states"]
            names = (*function["inputs"], *function["outputs"], *states)
            assert [name for name in names if f"`{name}`" not in page] == []


def test_the_bundle_is_valid_and_its_probes_pass_in_fp16(followed, run_cli):
    for check in (
        ["validate"],
        ["lint"],
        ["inspect", "--cost"],
        ["replay", "--engine", "numpy-fp16"],
    ):
        result = run_cli(app_of("coreml-bundle"), check[0], followed, *check[1:])
        assert result.code == 0, result


def test_its_graphs_keep_to_their_caps_on_op_count(followed):
    assert list(misfits(followed, CAPS.get(followed.name, {}))) == []


def test_its_probes_pass_on_core_ml_or_off_a_mac_on_its_double(followed, request):
    if sys.platform != "darwin":
        request.getfixturevalue("fake_mac")
    session = bundle_spec.Session(followed, engine="coreml")
    assert session.manifest["probes"]
    assert bundle_spec.replay(session) == []


def test_each_graph_gives_the_same_bits_compiled(followed, tmp_path):
    manifest = bundle_spec.Session(followed).manifest
    for name, graph in manifest["graphs"].items():
        package, compiled = followed / graph["formats"]["mlpackage"], tmp_path / f"{name}.mlmodelc"
        write_compiled(package, compiled)
        assert_same_bits(package, compiled)
        # These two apps load nothing else.
        assert ("mlmodelc" in graph["formats"]) == (followed.name in ("moss-tts", "omnivoice"))


def test_the_portable_compiler_writes_what_xcode_does_and_core_ml_runs_it(
    followed, tmp_path, request, monkeypatch
):
    if sys.platform != "darwin":
        if followed.name != "llm":
            pytest.skip("platform: needs Xcode; its double checks this test's steps on one model")
        FakeXcode(monkeypatch, request.getfixturevalue("fake_mac"))
    bundle = shutil.copytree(followed, tmp_path / "bundle")
    bundle_spec.compile_bundle(bundle, compiler="portable")
    session = bundle_spec.Session(bundle, engine="coreml", max_loaded=1)
    for name, graph in session.manifest["graphs"].items():
        for function in graph["functions"]:
            assert session.model(name, function).path.suffix == ".mlmodelc"
    assert bundle_spec.replay(session) == []
    for name, graph in session.manifest["graphs"].items():
        package = bundle / graph["formats"]["mlpackage"]
        ours, apples = (tmp_path / name / by / "model.mlmodelc" for by in ("ours", "apples"))
        write_compiled(package, ours)
        compile_package(package, apples, target=("ios", session.manifest["minimum_os"]["ios"]))
        assert_like_apples(ours, apples)


def test_the_worked_example_of_a_new_model_verifies_and_fails_once_it_is_broken(tmp_path, run_cli):
    page = ROOT / "docs/develop/adding-a-model.md"
    example = "\n".join(blocks(page, "python"))
    broken = re.search(r"the rows `(.*?)`", page.read_text("utf-8"))[1]
    with chdir(tmp_path):
        exec(example, names := {})
        assert run_cli(names["app"], "build", "--out", "other", "--stand-in").code == 0
        assert "verified against torch" in run_cli(names["app"], "verify", "other").out
        with pytest.raises(AssertionError):
            exec(example.replace("position, position + 1", broken), {})


def test_the_rules_for_text_are_the_runtimes():
    page = ROOT / "docs/app/text.md"
    assert blocks(page, "text")[0].split() == ABBREVIATIONS.split()
    sections = page.read_text("utf-8").replace("↵", "\r").split("\n## ")
    for section, step in zip(sections[2:], (to_plain_text, clean_up), strict=True):
        examples = re.findall(r"\| `([^`]+)` \| `([^`]+)` \|$", section, re.M)
        assert examples
        for given, result in examples:
            assert step(given.replace("\r", "\n")) == result.replace("\r", "\n")


def test_each_page_is_in_the_manuals_index():
    index = (ROOT / "docs/README.md").read_text("utf-8")
    pages = (page.relative_to(ROOT / "docs") for page in ROOT.glob("docs/**/*.md"))
    assert [page for page in pages if f"({page})" not in index] == [Path("README.md")]


def test_each_page_has_a_command_before_its_first_section():
    pages = set(ROOT.glob("docs/**/*.md"))
    pages -= {ROOT / "docs/README.md", ROOT / "docs/glossary.md"}
    assert [p for p in pages if "```sh" not in p.read_text("utf-8").partition("\n## ")[0]] == []
