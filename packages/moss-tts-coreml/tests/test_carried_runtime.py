"""The bundle carries its runtime. `nox -s install-check` installs it and runs it."""

import base64
import hashlib
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from declared import PROJECTS
from packaging.requirements import Requirement

import moss_tts_coreml
from moss_tts_coreml.converter import wheels


def required(bundle):
    lines = (bundle / "requirements-runtime.txt").read_text().splitlines()
    return [line for line in lines if not line.startswith("#")]


def opened(wheel):
    (found,) = metadata.distributions(path=[str(wheel)])
    return found


def test_the_requirements_are_paths_to_every_package_of_ours_that_is_needed(toy):
    assert all(line.startswith("./wheels/") for line in required(toy))
    carried = [opened(toy / line) for line in required(toy)]
    named = {Requirement(line).name for each in carried for line in each.requires}
    assert {each.name for each in carried} == {"moss-tts-coreml", *named & PROJECTS.keys()}


def test_a_wheel_records_each_of_its_files_and_holds_no_path_of_the_machine(toy):
    local = [str(path).encode() for path in (Path(moss_tts_coreml.__file__).parents[4], sys.prefix)]
    for line in required(toy):
        with zipfile.ZipFile(toy / line) as wheel:
            files = {name: wheel.read(name) for name in wheel.namelist()}
        recorded = {str(file): file.hash for file in opened(toy / line).files}
        assert recorded.keys() == files.keys()
        for name, data in files.items():
            assert not any(path in data for path in local), name
            if not name.endswith("/RECORD"):
                digest = base64.urlsafe_b64decode(f"{recorded[name].value}=")
                assert digest == hashlib.sha256(data).digest()


def test_litter_and_dates_do_not_change_a_wheel(tmp_path, monkeypatch):
    expected = wheels.pack_wheel("moss-tts-coreml")
    source = Path(moss_tts_coreml.__file__).parent
    copy = shutil.copytree(source, tmp_path / "copy", copy_function=shutil.copyfile)
    (copy / "__pycache__").mkdir(exist_ok=True)
    for name in (".env", "cli.py~", "__pycache__/cli.pyc"):
        (copy / name).write_text("private")
    monkeypatch.setattr(wheels.resources, "files", lambda package: copy)
    assert wheels.pack_wheel("moss-tts-coreml") == expected


@pytest.mark.parametrize(
    ("arguments", "status"),
    [(["run_coreml.py"], 2), (["benchmark_coreml.py"], 2), (["-c", "import run_coreml"], 1)],
)
def test_without_the_runtime_a_script_says_what_to_install(toy, arguments, status):
    command = [sys.executable, "-SEB", *arguments]  # -S and -E hide what is installed
    result = subprocess.run(command, cwd=toy, capture_output=True, text=True)
    assert result.returncode == status
    assert result.stderr.endswith("run: pip install -r requirements-runtime.txt\n")
