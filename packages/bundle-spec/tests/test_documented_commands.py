"""The manual's `coreml-bundle` commands run as written: on doubles of a Mac, and a loopback Hub."""

import re
import shlex
import shutil

import numpy as np
import pytest
from bundle_edits import contents
from device_doubles import FakePlanner, FakeXcode
from manual_pages import ROOT, commands
from toy_bundle import MIX, ROWS

import bundle_spec

# huggingface_hub's own way of sending a file.
pytestmark = pytest.mark.filterwarnings("ignore:Use .content=:DeprecationWarning")

FOLDERS = {"BUNDLE", "FOLDER", "OLD", "NEW", "my-model", "dist/model", "dist/zenz"}
FOR_THE_TOY = {"300": 2, "stateful-8bit": "small"}
# Checks that the toy fails, with what they say.
FAILING = {
    "placement BUNDLE --min-ane-share 0.9": "[placement-share]",
    "diff owner/name dist/model": "[file-removed] decode.mlmodelc",
}


@pytest.mark.parametrize(
    "page",
    [
        "docs/check/validation.md",
        "docs/check/lint.md",
        "docs/check/debugging.md",
        "docs/build/publishing.md",
        "packages/bundle-spec/README.md",
    ],
)
def test_a_page_can_be_followed(page, cli, hub, bundle, fake_mac, tmp_path, monkeypatch):
    FakeXcode(monkeypatch, fake_mac), FakePlanner(monkeypatch)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(bundle / "decode.mlpackage", "Model.mlpackage")
    np.savez("first.npz", x=ROWS[:2])
    np.savez("first-out.npz", hidden=ROWS[:2].sum(0, keepdims=True) @ MIX.T)
    if page != "docs/build/publishing.md":  # which starts with no repository
        hub.add("owner/name", contents(bundle))
    lines = [words for program, *words in commands(ROOT / page) if program == "coreml-bundle"]
    assert lines
    for words in lines:
        if "owner/name@v1.1.0" in words:  # the page leaves that second push to the reader
            tags = hub.repositories["owner/name"].tags
            tags["v1.1.0"] = tags["v1.0.0"]
        result = cli(*(FOR_THE_TOY.get(w, bundle if w in FOLDERS else w) for w in words))
        finding = FAILING.get(" ".join(words), "")
        assert (result.code, finding in result.out) == (int(bool(finding)), True), (words, result)


def test_a_model_of_ones_own_is_checked_fixed_verified_and_published(
    cli, hub, tmp_path, monkeypatch
):
    text, names, said = (ROOT / "docs/check/README.md").read_text("utf-8"), {}, ""
    monkeypatch.chdir(tmp_path)
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S):
        if language == "python":
            exec(block, names)
        if "--license" in block:  # the page has the reader save this file
            (tmp_path / "my-model/LICENSE").write_text("Apache License")
        for line in re.findall(r"^coreml-bundle (.*)", block, re.M):
            result = cli(*shlex.split(line, comments=True))
            assert result.code == line.endswith("# fails"), (line, result)
            said += result.out
    assert [rule for rule in re.findall(r"`(fp16-[\w-]+)`", text) if rule not in said] == []
    assert bundle_spec.Session(tmp_path / "my-model").manifest["verification"]
    assert "Model.mlpackage/Manifest.json" in hub.repositories["owner/name"].files("main")
