"""Installs each package alone, into an empty environment outside the checkout, and runs it.

It checks the last commit: uncommitted changes are not in the clone that it installs from.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

from demo import DEMOS

ROOT = Path(__file__).parent.parent
ROUTES = ("wheel", "git", "editable")
LIBRARIES = ("mlprogram", "bundle-spec", "coreml-model-kit")
PREDICT = """
import sys, numpy, mlprogram
logits = mlprogram.load(sys.argv[1]).predict({"input_ids": numpy.int32([[5, 6]])})["logits"]
assert logits.shape[1] == 2 and numpy.isfinite(logits).all()
"""
NO_TORCH = """
from importlib.util import find_spec
assert not find_spec("torch") and not find_spec("transformers")
"""


class Checker:
    def __init__(self, folder: Path, python: str) -> None:
        self.folder, self.python = folder, python
        self.clone = folder / "clone"
        self.run("git", "clone", "--quiet", ROOT, self.clone)
        # Git cannot fetch from a shallow clone, as CI's is, so this one gets a new history.
        shutil.rmtree(self.clone / ".git")
        settings = ("user.name=check", "user.email=check@localhost", "commit.gpgsign=false")
        git = ["git", "-C", str(self.clone), *(word for s in settings for word in ("-c", s))]
        for step in (["init"], ["add", "--all"], ["commit", "--no-verify", "--message=check"]):
            self.run(*git, *step)
        # This builds each wheel from its sdist.
        self.run("uv", "build", "--quiet", "--all-packages", "--directory", self.clone)

    def run(self, *command: str | Path, status: int = 0) -> str:
        """A command's stderr."""
        environment = os.environ | {"UV_CONSTRAINT": str(ROOT / "constraints.txt")}
        done = subprocess.run(
            command, cwd=self.folder, env=environment, capture_output=True, text=True
        )
        if done.returncode != status:
            said = done.stdout + done.stderr
            sys.exit(f"{shlex.join(map(str, command))}: exit {done.returncode}\n{said}")
        return done.stderr

    def install(self, package: str, route: str) -> Path:
        """The `bin` folder of a new environment."""
        environment = self.folder / f"{package}-{route}"
        self.run("uv", "venv", "--quiet", "--python", self.python, environment)
        requirements = {
            # A wheel only names its siblings, which are on no index, so each is given.
            "wheel": [self.wheel(name) for name in sorted(self.with_siblings(package))],
            "git": [f"{package} @ git+{self.clone.as_uri()}#subdirectory=packages/{package}"],
            "editable": [f"--editable={self.clone}/packages/{package}"],
        }
        self.run("uv", "pip", "install", "--python", environment, *requirements[route])
        self.run(environment / "bin/python", "-c", NO_TORCH)
        return environment / "bin"

    def wheel(self, package: str) -> str:
        return str(next(self.clone.glob(f"dist/{package.replace('-', '_')}-*.whl")))

    def check_wheel(self, package: str) -> None:
        """A runtime can do without some files, such as C sources, and only be slower."""
        source = self.clone / "packages" / package / "src"
        wanted = {
            Path(folder, name).relative_to(source).as_posix()
            for folder, _, names in os.walk(source, followlinks=True)
            for name in names
        }
        with zipfile.ZipFile(self.wheel(package)) as wheel:
            if missing := wanted.difference(wheel.namelist()):
                sys.exit(f"The wheel of {package} lacks {', '.join(sorted(missing))}.")

    def with_siblings(self, package: str) -> set[str]:
        project = tomllib.loads((self.clone / "packages" / package / "pyproject.toml").read_text())
        siblings = project.get("tool", {}).get("uv", {}).get("sources", {})
        return {package}.union(*map(self.with_siblings, siblings))

    def check_model(self, model: str, route: str) -> None:
        tools = self.install(f"{model}-coreml", route)
        command, bundle = tools / f"{model}-coreml", self.folder / f"{model}-{route}.bundle"
        # The runtime alone cannot build. It must say how to, and the advice must work.
        build = (command, "build", "--stand-in", "--out", bundle)
        advice = self.run(*build, status=2).partition("Run: ")[2]
        runtime_only = tools.parent.with_suffix(".txt")
        freeze = ["uv", "pip", "freeze", "--python", str(tools.parent)]
        runtime_only.write_bytes(subprocess.check_output(freeze, stderr=subprocess.DEVNULL))
        # Only the real MOSS checkpoint needs torch, which can be gigabytes.
        self.run(*(word for word in shlex.split(advice) if not word.startswith("torch")))
        self.run(*build)

        self.run("uv", "pip", "sync", "--python", tools.parent, runtime_only)
        self.run(tools / "coreml-bundle", "validate", bundle)
        subcommand, *arguments = DEMOS[model].runs[0]
        self.run(command, subcommand, bundle, *(each.format(bundle=bundle) for each in arguments))

    def check_library(self, package: str, route: str) -> None:
        tools, bundle = self.install(package, route), self.folder / f"zenz-{route}.bundle"
        if package == "mlprogram":
            self.run(tools / "python", "-c", PREDICT, next(bundle.rglob("*stateless-fp16*")))
        elif package == "bundle-spec":
            self.run(tools / "coreml-bundle", "validate", bundle)
            self.run(tools / "coreml-bundle", "lint", bundle)
        else:
            self.run(tools / "python", "-c", "import coreml_model_kit.commands")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="a version or a path")
    parser.add_argument("--route", choices=ROUTES, action="append", help="default: all")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        checker = Checker(Path(folder), options.python)
        for package in (*LIBRARIES, *(f"{model}-coreml" for model in DEMOS)):
            checker.check_wheel(package)
        for route in options.route or ROUTES:
            for model in DEMOS:
                checker.check_model(model, route)
                print(f"ok  {route:8}  {model}-coreml", flush=True)
            for package in LIBRARIES:
                checker.check_library(package, route)
                print(f"ok  {route:8}  {package}", flush=True)


if __name__ == "__main__":
    main()
