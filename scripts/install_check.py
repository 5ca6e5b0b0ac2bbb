"""Installs each package alone, as a user would, and runs its main job.

Each goes into an empty environment outside the checkout, with no constraints file.
"""

import argparse
import os
import shlex
import sys
import tempfile
import zipfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

from declared import PROJECTS, extras_of
from demo import DEMOS
from fresh_environment import CheckError, Clone, Environment, Setup, run

ROUTES = ("path", "git", "wheel")
VERSIONS = ("newest", "lowest")
GPT2 = "openai-community/gpt2"
PREDICT = """
import sys, numpy, mlprogram
inputs = {"input_ids": numpy.int32([[5, 6]])}
logits = mlprogram.load(sys.argv[1], engine=sys.argv[2]).predict(inputs)["logits"]
assert logits.shape[1] == 2 and numpy.isfinite(logits).all()
"""
IMAGE_OUTPUT = """
import coremltools as ct, mlprogram
from coremltools.converters.mil import Builder as mb
from PIL import Image
program = mb.program([mb.TensorSpec((1, 3, 4, 4))])(lambda x: mb.add(x=x, y=1.0, name="y"))
model = ct.convert(program, inputs=[ct.ImageType("x", (1, 3, 4, 4))])
spec = model.get_spec()  # `convert` makes an image output only from torch or TensorFlow
output = spec.description.output[0].type.imageType
output.width, output.height, output.colorSpace = 4, 4, output.RGB
ct.models.MLModel(spec, weights_dir=model.weights_dir).save("image.mlpackage")
y = mlprogram.load("image.mlpackage").predict({"x": Image.new("RGB", (4, 4), (1, 2, 3))})["y"]
assert y.getpixel((0, 0))[:3] == (2, 3, 4)
"""
# For code that no job here reaches: the kit has no job of its own, and the Hub is not called.
IMPORT_ALL = """
import importlib, pkgutil, sys
package = importlib.import_module(sys.argv[1])
for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
    importlib.import_module(module.name)
"""
MOSS_FROM_PYTHON = """
from pathlib import Path
import soundfile
from run_coreml import Pipeline
audio, codes, report = Pipeline(Path("."), compute_unit="CPU_ONLY").synthesize("Hello.")
assert len(audio) and soundfile.info("hello.wav").duration
"""
# It reads the address from the server's first notice that has one, and stops the server at the end.
SERVE = """
import json, subprocess, sys, urllib.request
command = [sys.executable, "-m", "coreml_serve", *sys.argv[1:], "--port=0"]
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
    try:
        url = next(line for line in server.stderr if " at http" in line).split()[-1]
        client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        post = lambda path, **body: client.open(url + path, json.dumps(body).encode(), 120).read()
        reply = post("/v1/completions", model="llm", prompt="Hello.", max_tokens=2)
        assert json.loads(reply)["usage"]["completion_tokens"] == 2
        for kind in ("mp3", "opus", "pcm"):
            assert post("/v1/audio/speech", model="tts-1", input="Hello.", response_format=kind)
    finally:
        server.terminate()
"""


class Checker:
    """The checks of one setup. Those of the libraries use the bundles that the models built."""

    def __init__(self, folder: Path, clone: Clone, setup: Setup) -> None:
        self.folder, self.clone, self.setup = folder, clone, setup

    def environment(self, name: str, python: str | None = None) -> Environment:
        setup = Setup(python or self.setup.python, self.setup.versions, self.setup.route)
        return Environment(Path(tempfile.mkdtemp(prefix=name, dir=self.folder)), self.clone, setup)

    def runtime(self, package: str) -> Environment:
        environment = self.environment(package)
        environment.install(package)
        if heavy := {"torch", "transformers"}.intersection(environment.installed()):
            raise CheckError(f"{package} alone installs {min(heavy)}.")
        return environment

    def model(self, model: str) -> None:
        package, bundle = f"{model}-coreml", self.folder / model
        environment = self.runtime(package)
        runtime = environment.installed()
        build = (package, "build", "--stand-in", "--out", str(bundle))
        if self.setup.versions == "newest":
            self._follow_advice(environment, build)
        else:
            environment.install(package, "build")
        environment.run(*build)

        environment.uv_pip("uninstall", *environment.installed().keys() - runtime.keys())
        environment.run("coreml-bundle", "validate", bundle)
        job, *arguments = (each.format(bundle=bundle) for each in DEMOS[model].runs[0])
        environment.run(package, job, bundle, *arguments)
        if "normalize" in extras_of(package):
            environment.install(package, "normalize")
            environment.run(package, job, bundle, "It is 42.", "--normalize", "-o", "42.wav")

    def _follow_advice(self, environment: Environment, build: tuple[str, ...]) -> None:
        """The runtime alone cannot build. It must say how to, and that must equal `[build]`."""
        advice = shlex.split(environment.run(*build, status=2).stderr.partition("Run: ")[2])
        run(*(word for word in advice if not word.startswith("torch")), cwd=self.folder)
        advised = environment.installed()
        environment.install(build[0], "build")
        if environment.installed() != advised:
            raise CheckError(f"`{shlex.join(advice)}` is not what {build[0]}[build] installs.")

    def mlprogram(self) -> None:
        environment = self.runtime("mlprogram")
        package = next((self.folder / "zenz").rglob("*stateless-fp16*"))
        environment.run("python", "-c", PREDICT, package, "auto")
        environment.install("mlprogram", "image")
        environment.run("python", "-c", IMAGE_OUTPUT)

    def bundle_spec(self) -> None:
        environment = self.runtime("bundle-spec")
        for job in ("validate", "lint", "inspect"):
            environment.run("coreml-bundle", job, self.folder / "zenz")
        environment.run("python", "-c", IMPORT_ALL, "bundle_spec")

    def kit(self) -> None:
        environment = self.runtime("coreml-model-kit")
        extras = set(extras_of("coreml-model-kit")) - {"verify"}
        environment.install("coreml-model-kit", *extras)
        environment.run("python", "-c", IMPORT_ALL, "coreml_model_kit")

    def server(self) -> None:
        """Alone it has no runtime. It must say how to get each, and that must work."""
        environment = self.runtime("coreml-serve")
        bundles = [self.folder / model for model in ("llm", "moss-tts")]
        for bundle in bundles:
            if self.setup.versions == "newest":
                advice = environment.run("coreml-serve", bundle, "--port=0", status=2).stderr
                run(*shlex.split(advice.partition("Run: ")[2]), cwd=self.folder)
            else:
                environment.install(f"{bundle.name}-coreml")
        environment.run("python", "-c", SERVE, *bundles)

    def moss_bundle(self, python: str, *, pip: bool) -> None:
        """Someone who has the MOSS bundle, and no clone, does as its card says."""
        bundle, environment = self.folder / "moss-tts", self.environment("stranger", python)
        for wheel in bundle.rglob("*.whl"):
            self._compare_with_built(wheel)
        speak = ("python", "run_coreml.py", "Hello from Core ML.", "--output", "hello.wav")
        if "requirements-runtime.txt" not in environment.run(*speak, cwd=bundle, status=2).stderr:
            raise CheckError("run_coreml.py does not say what to install.")
        install = ("install", "-r", "requirements-runtime.txt")
        if pip:
            log = environment.folder / "pip.log"
            environment.run("python", "-m", "ensurepip")
            environment.run("python", "-m", "pip", *install, "--log", log, cwd=bundle)
            for name in PROJECTS:
                if f"to search for versions of {name}:" in log.read_text():
                    raise CheckError(f"pip looked for {name} on the index.")
        else:
            environment.uv_pip(*install, cwd=bundle)
        environment.run(*speak, cwd=bundle)
        environment.run("python", "-c", MOSS_FROM_PYTHON, cwd=bundle)

    def _compare_with_built(self, carried: Path) -> None:
        def contents(path: Path) -> dict[str, bytes]:
            with zipfile.ZipFile(path) as wheel:
                names = (
                    name for name in wheel.namelist() if not name.endswith(("WHEEL", "RECORD"))
                )
                return {name: wheel.read(name) for name in names}

        built = self.clone.wheel(carried.name.partition("-")[0])
        if differing := contents(carried).items() ^ contents(built).items():
            raise CheckError(f"{carried.name} differs from the built wheel in {min(differing)[0]}.")

    def verify(self, model: str) -> None:
        package, environment = f"{model}-coreml", self.environment(model)
        # First alone, since transformers overrides some lower bounds of the converter's.
        environment.install(package, "build")
        environment.install(package, "verify", torch=True)
        environment.run(package, "build", "--stand-in", "--out", "bundle")
        environment.run(package, "verify", "bundle")

    def gpt2(self) -> None:
        environment = self.environment("gpt2")
        if self.setup.versions == "lowest":
            environment.install("zenz-coreml", "build")
        environment.install("zenz-coreml", "verify", torch=True)
        environment.run("zenz-coreml", "build", "--checkpoint", GPT2, "--out", "bundle")
        environment.run("coreml-bundle", "validate", "bundle")
        print(environment.run("zenz-coreml", "verify", "bundle").stdout)


def run_checks(setup: Setup, checks: dict[str, Callable[[], None]]) -> bool:
    def passes(name: str) -> bool:
        title = f"{setup.versions:6}  {setup.route:5}  {name}"
        try:
            checks[name]()
        except CheckError as error:
            print(f"FAILED  {title}\n{error}", flush=True)
            return False
        print(f"ok      {title}", flush=True)
        return True

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
        return all(list(pool.map(passes, checks)))


def check_setup(checker: Checker, options: argparse.Namespace, other_python: str) -> bool:
    setup = checker.setup
    if options.gpt2:
        return run_checks(setup, {GPT2: checker.gpt2})
    if options.verify:
        checks = {f"{m}-coreml[verify]": partial(checker.verify, m) for m in DEMOS}
        return run_checks(setup, {**checks})
    users: dict[str, Callable[[], None]] = {
        "mlprogram": checker.mlprogram,
        "bundle-spec": checker.bundle_spec,
        "coreml-model-kit": checker.kit,
        "coreml-serve": checker.server,
    }
    if setup.versions == "newest":
        # pip takes far longer than uv, so it has its turn on one route.
        pip = setup.route == "wheel"
        name = f"the MOSS bundle's own usage, by {'pip' if pip else 'uv'}"
        users = {name: partial(checker.moss_bundle, other_python, pip=pip), **users}
    models = run_checks(setup, {f"{m}-coreml": partial(checker.model, m) for m in DEMOS})
    are_built = all((checker.folder / model).is_dir() for model in DEMOS)
    return are_built and run_checks(setup, users) and models


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--python",
        action="append",
        help="a version or a path. Given twice, the MOSS bundle of each is also run by the other",
    )
    parser.add_argument("--versions", choices=VERSIONS, action="append", help="default: both")
    parser.add_argument(
        "--route", choices=ROUTES, action="append", help="default: path, as in the README"
    )
    jobs = parser.add_mutually_exclusive_group()
    jobs.add_argument("--verify", action="store_true", help="verify each stand-in; needs torch")
    jobs.add_argument("--gpt2", action="store_true", help=f"build, validate and verify {GPT2}")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    pythons = options.python or [sys.executable]
    passed = True
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MLPROGRAM_CACHE"] = f"{scratch}/cache"
        os.environ["PYTHONPYCACHEPREFIX"] = f"{scratch}/bytecode"
        os.environ["OMP_NUM_THREADS"] = "1"  # the checks run side by side, and idle threads spin
        clone = Clone(Path(scratch, "clone"))
        for index, python in enumerate(pythons):
            print(f"Python {python}", flush=True)
            for versions, route in product(options.versions or VERSIONS, options.route or ["path"]):
                with tempfile.TemporaryDirectory(dir=scratch) as folder:
                    checker = Checker(Path(folder), clone, Setup(python, versions, route))
                    passed &= check_setup(checker, options, pythons[index - 1])
    sys.exit(not passed)


if __name__ == "__main__":
    try:
        main()
    except CheckError as error:
        sys.exit(str(error))
