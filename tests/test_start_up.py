"""A program starts with few imports, and Ctrl-C among them is as quiet as it is later."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
from manual_pages import MODULES, PROGRAMS, ROOT

STUBS = sorted(ROOT.glob("packages/*/src/*/internal.pyi")) + sorted(
    ROOT.glob("packages/*/src/*/*/*.pyi")
)
each_program = pytest.mark.parametrize("package", PROGRAMS.values())

INTERRUPTED = """
import signal, sys, time

def directly():
    signal.raise_signal(signal.SIGINT)

def in_an_extension():
    try:
        directly()
    except KeyboardInterrupt:
        raise ImportError from None

def in_a_finalizer():
    type("Dying", (), {{"__del__": lambda _: directly()}})()
    for _ in range(3000):
        time.sleep(0.01)
    print("It went on.")

class Interrupter:
    def find_spec(self, name, *_):
        if name == {module!r}:
            {how}()

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
sys.meta_path.insert(0, Interrupter())
from {package}.__main__ import main
main({arguments!r})
"""


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


@each_program
def test_help_imports_nothing_heavy(package):
    result = python("-X", "importtime", "-m", package, "--help")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "Options:" in result.stdout
    assert "typer" in imported
    assert imported.isdisjoint({"huggingface_hub", "jsonschema", "numpy", "regex", "rich", "yaml"})


@pytest.mark.parametrize(
    ("package", "module", "how", "arguments"),
    [
        *((package, "typer", "directly", ["--help"]) for package in PROGRAMS.values()),
        ("bundle_spec", "numpy", "in_an_extension", ["validate", "."]),
        ("bundle_spec", "numpy", "in_a_finalizer", ["validate", "."]),
    ],
)
def test_ctrl_c_during_an_import_prints_nothing(package, module, how, arguments):
    script = INTERRUPTED.format(package=package, module=module, how=how, arguments=arguments)
    result = python("-c", script)
    assert (result.returncode, result.stdout, result.stderr) == (130, "", "")


@pytest.mark.parametrize("package", ["mlprogram", *MODULES.values()])
def test_a_type_checker_sees_the_names_that_a_program_gets(package):
    module = importlib.import_module(package)
    stub = Path(module.__file__).with_suffix(".pyi").read_text()
    assert sorted(re.findall(r" as (\w+)", stub)) == module.__all__
    assert all(hasattr(module, name) for name in module.__all__)


@pytest.mark.parametrize("stub", STUBS, ids=lambda stub: str(stub).partition("/src/")[2])
def test_every_name_that_siblings_may_import_is_there(stub):
    door = str(stub.with_suffix("")).partition("/src/")[2].removesuffix("/__init__")
    module = importlib.import_module(door.replace("/", "."))
    assert all(hasattr(module, name) for name in module.__all__)


def test_a_submodule_does_not_hide_the_function_of_its_name():
    script = "import zenz_coreml.build; from zenz_coreml import *; print(build.__module__)"
    assert python("-c", script).stdout == "zenz_coreml.build\n"
