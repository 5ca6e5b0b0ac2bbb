"""What the packages' pyproject.toml files require."""

import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).resolve().parent.parent
PROJECTS = {
    path.parent.name: tomllib.loads(path.read_text("utf-8"))["project"]
    for path in sorted(ROOT.glob("packages/*/pyproject.toml"))
}


def extras_of(package: str) -> list[str]:
    return list(PROJECTS[package].get("optional-dependencies", ()))


def declared(package: str, extras: Iterable[str] = ()) -> list[Requirement]:
    """What the package itself names, on any platform."""
    project = PROJECTS[package]
    optional = (line for extra in extras for line in project["optional-dependencies"][extra])
    return [Requirement(line) for line in (*project["dependencies"], *optional)]


def needed(package: str, extras: Iterable[str], python: str) -> Iterator[Requirement]:
    """What the package and the siblings below it name, on this platform and a Python like 3.11."""
    for each in declared(package, extras):
        if not each.marker or each.marker.evaluate({"python_version": python}):
            yield each
            if each.name in PROJECTS:
                yield from needed(each.name, each.extras, python)


def floors(requirements: Iterable[Requirement]) -> dict[str, Version]:
    """The oldest version of each third-party package that all of `requirements` admit."""
    bounds = sorted(
        (each.name, Version(bound.version))
        for each in requirements
        for bound in each.specifier
        if bound.operator in (">=", "==") and each.name not in PROJECTS
    )
    return dict(bounds)
