"""The packages declare what they import, within bounds. `nox -s install-check` tries the bounds."""

import ast
import re
import sys
from collections import defaultdict

import pytest
from declared import PROJECTS, ROOT, declared, extras_of, floors
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

DISTRIBUTIONS = {
    "PIL": "pillow",
    "google": "protobuf",
    "markdown_it": "markdown-it-py",
    "yaml": "pyyaml",
}
NUMBERED_BY_DATE = {"packaging", "regex"}
REQUIRED = {package: declared(package, extras_of(package)) for package in PROJECTS}
THIRD_PARTY = [each for named in REQUIRED.values() for each in named if each.name not in PROJECTS]
PINS = [Requirement(line) for line in (ROOT / "constraints.txt").read_text().splitlines()]

each_package = pytest.mark.parametrize("package", PROJECTS)


def imported(package):
    for path in (ROOT / "packages" / package / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def admits(name, version):
    return any(
        version in each.specifier for each in THIRD_PARTY if each.name == name and not each.marker
    )


@each_package
def test_a_package_declares_what_it_imports(package):
    modules = set(imported(package)) - sys.stdlib_module_names
    used = {DISTRIBUTIONS.get(module, canonicalize_name(module)) for module in modules}
    assert used - {each.name for each in REQUIRED[package]} == {package}


@each_package
def test_a_siblings_compatible_releases_are_admitted_and_no_breaking_one(package):
    project = (ROOT / "packages" / package / "pyproject.toml").read_text()
    for name in PROJECTS.keys() & {each.name for each in REQUIRED[package]} - {package}:
        bounds = [each.specifier for each in REQUIRED[package] if each.name == name]
        major, minor, patch = Version(PROJECTS[name]["version"]).release
        now, later, breaking = (
            f"{major}.{v}" for v in (f"{minor}.{patch}", f"{minor}.99", minor + 1)
        )
        admitted = [all(v in each for each in bounds) for v in (now, later, breaking)]
        assert admitted == [True, True, False], name
        assert f"{name} = {{ workspace = true }}" in project


@each_package
def test_a_packages_version_is_its_newest_in_the_changelog(package):
    changelog = (ROOT / "packages" / package / "CHANGELOG.md").read_text("utf-8")
    listed = re.findall(r"^## (\S+)$", changelog, re.M)
    assert listed[:1] == [PROJECTS[package]["version"]]


def test_a_library_has_the_same_bounds_in_every_package():
    bounds = defaultdict(set)
    for each in THIRD_PARTY:
        bounds[each.name, str(each.marker)].add(each.specifier)
    assert {key: found for key, found in bounds.items() if len(found) > 1} == {}


@pytest.mark.parametrize("name", sorted({each.name for each in THIRD_PARTY}))
def test_bounds_admit_the_tested_version_and_not_the_next_major(name):
    tested = floors(pin for pin in PINS if pin.name == name)[name]
    assert name in floors(THIRD_PARTY)
    assert admits(name, tested)
    assert name in NUMBERED_BY_DATE or not admits(name, f"{tested.major + 1}.0")


def test_torch_is_admitted_only_at_the_tested_minor_version():
    major, minor, _ = floors(PINS)["torch"].release
    assert not admits("torch", f"{major}.{minor - 1}.9")
    assert not admits("torch", f"{major}.{minor + 1}.0")


@pytest.mark.parametrize(("name", "version"), [("tokenizers", "1.0.0"), ("pymorphy3", "2.0.0")])
def test_releases_that_are_known_to_fail_are_not_admitted(name, version):
    assert not admits(name, version)
