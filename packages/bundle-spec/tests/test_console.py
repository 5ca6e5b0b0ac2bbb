"""The conventions of every command, and what `inspect` prints."""

import errno
import json
import logging
import os
import subprocess
import sys
from importlib import metadata

import numpy as np
import pytest

import mlprogram
from bundle_spec import BundleError, console
from bundle_spec.console.options import parse_compute_units, parse_encoding
from bundle_spec.metrics import agreement, cosine, kl_divergence, max_error, snr_db

MAIN = [sys.executable, "-c", "from bundle_spec.cli import app; app()"]


def app_that(action):
    app = console.App("A test.", "tested")
    app.command("run")(lambda: action())
    return app


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (BundleError("bad \x1b[2J"), 2, "error: bad \\x1b[2J\n"),
        (OSError(errno.ENOSPC, "No space left"), 2, "error: [Errno 28] No space left\n"),
        (MemoryError(), 2, "error: out of memory\n"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_an_error_is_one_line_and_no_traceback(run_cli, error, code, message):
    def fail():
        raise error

    result = run_cli(app_that(fail), "run")
    assert (result.code, result.out, result.err) == (code, "", message)


def test_notices_go_to_stderr_once(run_cli):
    app = app_that(lambda: logging.getLogger("tested.part").info("working"))
    assert [run_cli(app, "run").err for _ in range(2)] == ["working\n"] * 2


@pytest.mark.parametrize(
    ("sink", "code", "message"),
    [("a closed pipe", 141, b""), ("/dev/full", 2, b"error: [Errno 28] No space left on device\n")],
)
def test_output_that_cannot_be_written_prints_no_traceback(toy, monkeypatch, sink, code, message):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    if sink == "a closed pipe":
        reader, writer = os.pipe()
        os.close(reader)
    elif sys.platform == "linux":
        writer = os.open(sink, os.O_WRONLY)
    else:
        pytest.skip(f"platform: no {sink}")
    result = subprocess.run([*MAIN, "validate", toy], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (code, message)


def test_streams_that_the_caller_closed_are_empty(toy):
    command = ["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *MAIN, "validate", toy]
    assert subprocess.run(command).returncode == 0


def test_output_is_utf_8_in_any_locale(toy):
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    result = subprocess.run([*MAIN, "inspect", toy, "--json"], capture_output=True, env=environment)
    assert "voices/é.json" in json.loads(result.stdout)["download"]


PROGRAMS = [
    each
    for each in metadata.entry_points(group="console_scripts")
    if each.name == "coreml-bundle" or each.name.endswith("-coreml")
]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda each: each.name)
def test_each_program_gives_its_version_and_a_help_that_imports_little(program):
    def run(option):
        command = [sys.executable, "-X", "importtime", "-m", program.module, option]
        return subprocess.run(command, capture_output=True, text=True, check=True)

    assert run("--version").stdout == f"{program.name} {program.dist.version}\n"
    shown = run("--help")
    imported = {line.rpartition("|")[2].strip() for line in shown.stderr.splitlines()}
    assert "--version" in shown.stdout
    assert imported & {"typer", "chardet", "importlib.metadata", "numpy"} == {"typer"}


@pytest.mark.parametrize("name", ["klingon", "base64", ""])
def test_an_encoding_must_be_one_of_text(name):
    assert parse_encoding("Windows-1252") == "Windows-1252"
    with pytest.raises(mlprogram.InputError, match=f"--encoding: .* found '{name}'"):
        parse_encoding(name)


def test_compute_units_are_parsed_for_all_or_by_role():
    assert parse_compute_units("") == {}
    assert parse_compute_units("all, head=cpuOnly") == {"*": "all", "head": "cpuOnly"}
    with pytest.raises(mlprogram.InputError, match="found 'ane'"):
        parse_compute_units("head=ane")


def test_a_table_lines_up_wide_letters(capsys):
    console.print_table(("a", "b"), [("日本", 1), ("x\n", 2)])
    assert capsys.readouterr().out == "a     b\n日本  1\nx\\n   2\n"


def test_inspect_gives_the_contract_and_each_download(cli, toy):
    lines = [" ".join(line.split()) for line in cli("inspect", toy).out.splitlines()]
    sizes = json.loads(cli("inspect", toy, "--json").out)["variants"]["small"]
    assert sizes == {path: (toy / path).stat().st_size for path in sizes}
    for line in (
        "Minimum OS: ios 18.0, macos 15.0",
        "Verified: on numpy",
        "main input x float16 [1..8, 32]",
        "t1 (default) input hidden float16 [1, 32]",
        "prefill:cache decode:cache",
        "embed.bin int8 [16, 32] stored x scales.bin[index on axis 0] / 127",
        f"Download of variant small: {sum(sizes.values()):,} bytes. Steps only.",
    ):
        assert line in lines


def test_inspect_counts_the_cost_of_each_function(cli, toy):
    cost = json.loads(cli("inspect", toy, "--cost", "--json").out)["cost"]
    assert [cost["head"][name]["multiply_adds"] for name in ("t1", "t2")] == [16 * 32, 2 * 16 * 32]
    assert cost["decode"]["main"]["state_bytes"] == 2 * 32
    assert "1,024" in cli("inspect", toy, "--cost").out


def test_metrics_have_their_textbook_values():
    a, b = np.array([3.0, 4.0]), np.array([4.0, 3.0])
    assert (cosine(a, b), max_error(a, b)) == (pytest.approx(24 / 25), 1)
    assert (cosine(0 * a, 0 * b), cosine(0 * a, b)) == (1, 0)
    assert (snr_db(1.1 * a, a), snr_db(a, a)) == pytest.approx((20, 300))
    assert agreement(a, np.array([3.0, 0.0])) == 0.5
    divergence = kl_divergence(np.log([0.25, 0.75]), np.log([0.5, 0.5]) + 7)
    assert divergence == pytest.approx(0.5 * np.log(2) + 0.5 * np.log(2 / 3))
    masked = np.array([0.0, -np.inf])
    assert kl_divergence(masked, masked) == 0
