"""Checks, before any work starts, that a job's dependencies are installed."""

import importlib
import importlib.util
import shlex
import sys
from collections.abc import Iterator
from importlib import metadata

from coreml_model_kit.errors import InstallError
from mlprogram.internal import import_coremltools

_KIT = "coreml-model-kit"
_EXTRAS = {"build": ("ml_dtypes", "safetensors"), "verify": ("torch", "transformers")}
_NATIVE_LIBRARIES = ("libmilstoragepython", "libmodelpackage", "_deps.kmeans1d._core")


def require_extra(distribution: str, extra: str, *modules: str) -> None:
    """Fail with the install command unless `modules`, by default the extra's usual ones, exist."""
    for module in modules or _EXTRAS[extra]:
        if importlib.util.find_spec(module) is None:
            wanted = sorted(set(_requirements(distribution, extra)))
            command = shlex.join(["uv", "pip", "install", "--python", sys.executable, *wanted])
            raise InstallError(f"This needs {module}, from {distribution}[{extra}]. Run: {command}")


def require_converter(distribution: str) -> None:
    """coremltools imports without its native libraries, and would fail only when saving."""
    require_extra(distribution, "build")
    import_coremltools()
    for library in _NATIVE_LIBRARIES:
        try:
            importlib.import_module(f"coremltools.{library}")
        except ImportError as error:
            raise InstallError(
                f"coremltools is installed without its native library {library}, so it cannot "
                "write packages. Install its wheel: there is one for Python 3.11 to 3.13, "
                "on macOS and on x86-64 Linux."
            ) from error


def tool_versions(distribution: str) -> dict[str, str]:
    """What `bundle.json` records of the tools. Some faults depend on coremltools' version."""
    names = (distribution, _KIT, "bundle-spec", "coremltools", "numpy")
    return {name: metadata.version(name) for name in names}


def _requirements(distribution: str, extra: str) -> Iterator[str]:
    """What an extra adds. Our own packages are not named: they are on no public index."""
    from packaging.requirements import Requirement

    for requirement in map(Requirement, metadata.requires(distribution) or ()):
        marker = requirement.marker
        if marker and marker.evaluate({"extra": extra}) and not marker.evaluate({"extra": ""}):
            if requirement.name in (_KIT, distribution):
                for inner in sorted(requirement.extras):
                    yield from _requirements(requirement.name, inner)
            else:
                yield f"{requirement.name}{requirement.specifier}"
