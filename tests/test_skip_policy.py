"""A plain run skips what it cannot test. The run of `.ci/run` fails instead."""

import os
import shutil
import subprocess

import pytest
from manual_pages import ROOT

CASES = """
import pytest

def test_data(external_data):
    external_data("absent")

@pytest.fixture(scope="session")
def sample(external_data):
    return external_data("absent")

def test_data_through_a_fixture(sample): ...

def test_download(hub_model):
    hub_model("absent/absent")

def test_library():
    pytest.importorskip("absent")

@pytest.mark.skipif(True, reason="a program is absent")
def test_program(): ...

@pytest.mark.skipif(True, reason="platform: needs Core ML")
def test_system(): ...

def test_processor():
    pytest.skip("platform: this processor lacks AVX-512")

@pytest.mark.xfail
def test_known_fault():
    raise ValueError

def test_that_needs_nothing(): ...
"""


@pytest.fixture
def run(pytester, pytestconfig, monkeypatch):
    """Runs a file of tests under the project's own conftest.py, with no data and no Hub."""
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, pytestconfig.getini("pythonpath"))))
    monkeypatch.setenv("COREML_TEST_DATA", str(pytester.path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("CC", "false")  # or each run would first compile the kernels
    pytester.makeconftest((ROOT / "conftest.py").read_text())
    return lambda source, *options: pytester.runpytest_subprocess(
        pytester.makepyfile(source), "-ra", *options
    )


def test_a_plain_run_skips_and_says_why(run):
    result = run(CASES)
    result.assert_outcomes(passed=1, xfailed=1, skipped=7)
    result.stdout.fnmatch_lines(["SKIPPED*third-party data absent is absent*"])
    assert result.ret == 0


@pytest.mark.parametrize("workers", [[], ["--numprocesses=1"]], ids=["alone", "xdist"])
def test_only_skips_for_the_platform_are_allowed(run, workers):
    result = run(CASES, "--fail-on-skip", *workers)
    result.assert_outcomes(passed=1, xfailed=1, skipped=2, failed=3, errors=2)
    result.stdout.fnmatch_lines(["Would skip: third-party data absent is absent*"])
    assert result.ret == 1


def test_a_file_that_skips_as_a_whole_fails_too(run):
    result = run("import pytest; pytest.importorskip('absent')", "--fail-on-skip")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["Would skip: could not import 'absent'*"])


def test_ci_stops_at_once_in_a_clone_without_the_data(tmp_path):
    script = shutil.copytree(ROOT / ".ci", tmp_path / "clone/.ci") / "run"
    (tmp_path / "dirname").symlink_to(shutil.which("dirname"))  # so it could install nothing
    command = [shutil.which("bash"), script]
    result = subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("No third-party test data is at ../shared/data.")
