"""An empty environment outside the checkout, into which a package is installed as a user would."""

import json
import os
import shlex
import shutil
import subprocess
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from declared import PROJECTS, ROOT, floors, needed
from packaging.utils import canonicalize_name
from packaging.version import Version

# Each of these would change what is installed or imported, or make every command compile again.
_UNSET = (
    *("UV_CONSTRAINT", "UV_OVERRIDE", "UV_EXCLUDE", "UV_EXCLUDE_NEWER", "UV_RESOLUTION"),
    *("PIP_CONSTRAINT", "PYTHONPATH", "VIRTUAL_ENV", "PYTHONDONTWRITEBYTECODE"),
)
# uv does not read pip's variable, which may offer a torch without CUDA.
_LINKS = [f"--find-links={link}" for link in os.environ.get("PIP_FIND_LINKS", "").split()]


class CheckError(Exception):
    """An install, or a job in it, went wrong."""


def run(*command: str | Path, cwd: Path, status: int = 0) -> subprocess.CompletedProcess[str]:
    variables = {name: value for name, value in os.environ.items() if name not in _UNSET}
    done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
    if done.returncode != status:
        said = done.stdout + done.stderr
        raise CheckError(f"{shlex.join(map(str, command))}: exit {done.returncode}\n{said}")
    return done


class Clone:
    """The files that git does not ignore, as they are now, in a repository of their own."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        listed = run(
            "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT
        )
        for name in listed.stdout.split("\0")[:-1]:
            if os.path.lexists(ROOT / name):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
        settings = ("user.name=check", "user.email=check@localhost", "commit.gpgsign=false")
        git = ["git", *(word for setting in settings for word in ("-c", setting))]
        for step in (["init"], ["add", "--all"], ["commit", "--no-verify", "--message=check"]):
            run(*git, *step, cwd=folder)
        run("uv", "build", "--all-packages", cwd=folder)  # each wheel from its sdist
        for package in PROJECTS:
            self._check_wheel(package)

    def wheel(self, package: str) -> Path:
        return next(self.folder.glob(f"dist/{package.replace('-', '_')}-*.whl"))

    def _check_wheel(self, package: str) -> None:
        """A runtime can do without some files, such as C sources, and only be slower."""
        source = self.folder / "packages" / package / "src"
        wanted = {
            Path(folder, name).relative_to(source).as_posix()
            for folder, _, names in os.walk(source, followlinks=True)
            for name in names
        }
        with zipfile.ZipFile(self.wheel(package)) as wheel:
            if missing := wanted.difference(wheel.namelist()):
                raise CheckError(f"The wheel of {package} lacks {', '.join(sorted(missing))}.")


@dataclass(frozen=True)
class Setup:
    """One way to install: `python` is a version or a path."""

    python: str
    versions: str
    route: str


def _share_bytecode(packages: Path, setup: Setup) -> None:
    """Compile each library once for all of a setup's environments, and not again in each.

    uv links the same files into each. Python still checks every source's size and time.
    """
    prefix = Path(os.environ["PYTHONPYCACHEPREFIX"])
    shared, link = prefix / f"{setup.versions}-{setup.route}", prefix.joinpath(*packages.parts[1:])
    for folder in (shared, link.parent):
        folder.mkdir(parents=True, exist_ok=True)
    link.symlink_to(shared)


class Environment:
    def __init__(self, folder: Path, clone: Clone, setup: Setup) -> None:
        self.folder, self.clone, self.setup = folder, clone, setup
        run("uv", "venv", "--python", setup.python, folder, cwd=folder.parent)
        (packages,) = folder.glob("lib/python*/site-packages")
        self.python = packages.parent.name.removeprefix("python")
        _share_bytecode(packages, setup)

    def run(
        self, program: str, *arguments: str | Path, status: int = 0, cwd: Path | None = None
    ) -> subprocess.CompletedProcess[str]:
        return run(self.folder / "bin" / program, *arguments, cwd=cwd or self.folder, status=status)

    def uv_pip(self, command: str, *arguments: str | Path, cwd: Path | None = None) -> str:
        pip = ("uv", "pip", command, "--python", self.folder)
        return run(*pip, *arguments, cwd=cwd or self.folder).stdout

    def installed(self) -> dict[str, Version]:
        listed = json.loads(self.uv_pip("list", "--format=json"))
        return {canonicalize_name(each["name"]): Version(each["version"]) for each in listed}

    def install(self, package: str, *extras: str, torch: bool = False) -> None:
        """Leaves torch out unless asked: only `verify` and a real MOSS checkpoint need it."""
        requirements = list(needed(package, extras, self.python))
        suffix = f"[{','.join(extras)}]" if extras else ""
        arguments = {
            "path": [f"{self.clone.folder}/packages/{package}{suffix}"],
            "git": [
                f"{package}{suffix} @ git+{self.clone.folder.as_uri()}"
                f"#subdirectory=packages/{package}"
            ],
            # A wheel only names its siblings, which are on no index, so each is given.
            "wheel": [
                f"{self.clone.wheel(package)}{suffix}",
                *{str(self.clone.wheel(r.name)) for r in requirements if r.name in PROJECTS},
            ],
        }[self.setup.route]
        if self.setup.versions == "lowest":
            # Naming the siblings' requirements makes them direct, by every route.
            others = {str(each) for each in requirements if each.name not in PROJECTS}
            arguments += ["--resolution=lowest-direct", *sorted(others)]
        if extras and not torch:
            (excluded := self.folder / "excluded.txt").write_text("torch\n")
            arguments.append(f"--excludes={excluded}")
        before = self.installed()
        self.uv_pip("install", *_LINKS, *arguments)
        if self.setup.versions == "lowest":
            self._check_floors(floors(requirements), skip=before)

    def _check_floors(self, declared: dict[str, Version], skip: Iterable[str]) -> None:
        """A lower bound that another package overrides, or that is no release, was not tried."""
        for name, version in self.installed().items():
            if name not in skip and declared.get(name) not in (None, Version(version.base_version)):
                raise CheckError(f"{name}>={declared[name]} gives {version}. Raise the bound.")
