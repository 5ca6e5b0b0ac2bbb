"""Ctrl-C, a full disk and a second build, met by the real commands: nothing is lost."""

import importlib
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
from bundle_edits import contents, rules

import bundle_spec
from zenz_coreml import cli as zenz

BUILDS = {
    "zenz_coreml": ["--only", "stateful-fp16"],
    "gemma_ru_coreml": ["--context", "64"],
    "moss_tts_coreml": [],
    "omnivoice_coreml": ["--buckets", "32"],
    "llm_coreml": ["--context", "64"],
}
# coremltools imports torch if it can, which takes longer than the build.
ZENZ_WITHOUT_TORCH = (
    "import sys; sys.modules.update(torch=None, transformers=None);"
    "from zenz_coreml.__main__ import main; main()"
)


@pytest.fixture
def package():
    return "zenz_coreml"


@pytest.fixture
def out(tmp_path, package):
    """An earlier bundle, with a person's file in it."""
    root, name = tmp_path / "мои модели" / "bundle", package.replace("_", "-")
    with bundle_spec.create(root, name=name, version="1.0.0") as draft:
        draft.manifest["tools"] = {name: "0.2.0"}
        draft.manifest["stand_in"] = True
        draft.write_text("built.txt", "earlier")
    (root / "notes.txt").write_text("mine")
    return root


def start(*arguments):
    """As a terminal would: in a process group of its own, which Ctrl-C goes to."""
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def test_a_second_build_is_refused_and_ctrl_c_ends_the_first_quietly(out, run_cli):
    before, recorded = contents(out.parent), set(out.parent.rglob("compression.json"))
    with start("-c", ZENZ_WITHOUT_TORCH, "build", "--stand-in", "--out", out) as first:
        while set(out.parent.rglob("compression.json")) <= recorded:  # until it has a draft
            assert first.poll() is None
            time.sleep(0.005)
        first.send_signal(signal.SIGSTOP)
        try:
            second = run_cli(zenz.app, "build", "--stand-in", "--out", out)
        finally:
            first.send_signal(signal.SIGINT)
            first.send_signal(signal.SIGCONT)
        assert ("Traceback" in first.stderr.read(), first.wait()) == (False, 130)
    assert (second.code, "another process is writing it" in second.err) == (2, True)
    assert (contents(out.parent), list(out.parent.iterdir())) == (before, [out])


def test_ctrl_c_ends_a_benchmarks_worker_quietly():
    script = """
from coreml_model_kit.jobs.benchmark import in_fresh_process
try:
    in_fresh_process(exec, "import os, time; print(os.getpgrp(), flush=True); time.sleep(60)")
except KeyboardInterrupt:
    pass
"""
    with start("-c", script) as parent:
        group = int(parent.stderr.readline())
        os.killpg(parent.pid, signal.SIGINT)
        assert parent.communicate(timeout=30) == ("", "")  # the pipes close only when both end
    assert group != parent.pid  # so it is as safe while it starts


@pytest.mark.parametrize("room", [200, 30_000])
@pytest.mark.parametrize("package", BUILDS)
def test_a_build_that_fills_the_disk_leaves_the_earlier_bundle(
    out, run_cli, full_disk, monkeypatch, package, room
):
    def fill_then_create(*arguments, **options):
        filling.enter_context(full_disk(room))
        return create(*arguments, **options)

    app, before = importlib.import_module(f"{package}.cli").app, contents(out.parent)
    create = bundle_spec.create
    monkeypatch.setattr(bundle_spec, "create", fill_then_create)
    with ExitStack() as filling:
        result = run_cli(app, "build", "--stand-in", "--out", out, *BUILDS[package])
    assert result.code == 2
    assert re.search("File too large|Is that disk full", result.err.splitlines()[-1])
    assert (contents(out.parent), list(out.parent.iterdir())) == (before, [out])


def test_a_build_goes_to_the_home_folder_that_the_shell_did_not_expand(out, run_cli, monkeypatch):
    monkeypatch.setenv("HOME", str(out.parent))
    result = run_cli(zenz.app, "build", "--stand-in", "--out=~/bundle", *BUILDS["zenz_coreml"])
    assert (result.code, result.out.startswith(str(out))) == (0, True)
    assert (rules(bundle_spec.validate(out)), (out / "notes.txt").read_text()) == (
        {"file-not-published"},
        "mine",
    )
