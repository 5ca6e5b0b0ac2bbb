"""Checks, before any work starts, that a job's dependencies are installed."""

import importlib
import importlib.util
import json
import shlex
from importlib import metadata
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from coreml_model_kit.errors import InstallError
from mlprogram.toolchain import import_coremltools

_EXTRAS = {"build": ("ml_dtypes", "safetensors"), "verify": ("torch", "transformers")}
_NATIVE_LIBRARIES = ("libmilstoragepython", "libmodelpackage", "_deps.kmeans1d._core")


def require_extra(distribution: str, extra: str, *modules: str) -> None:
    """Fail with the install command unless `modules`, by default the extra's usual ones, exist."""
    for module in modules or _EXTRAS[extra]:
        if importlib.util.find_spec(module) is None:
            command = shlex.join(["uv", "pip", "install", *_requirement(distribution, extra)])
            raise InstallError(f"This needs {module}, from the {extra} extra. Run: {command}")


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
    names = (distribution, "coreml-model-kit", "bundle-spec", "coremltools", "numpy")
    return {name: metadata.version(name) for name in names}


def _requirement(distribution: str, extra: str) -> list[str]:
    """Where this copy came from. The bare name would be looked up on a public index."""
    origin = json.loads(metadata.distribution(distribution).read_text("direct_url.json") or "{}")
    if "vcs_info" in origin:
        url = f"git+{origin['url']}@{origin['vcs_info']['commit_id']}"
        return [f"{distribution}[{extra}] @ {url}#subdirectory={origin.get('subdirectory', '.')}"]
    if origin.get("url", "").startswith("file:"):
        path = Path(url2pathname(urlparse(origin["url"]).path))
        editable = ["-e"] if origin.get("dir_info", {}).get("editable") else []
        return [*editable, f"{path}[{extra}]"]
    return [f"./packages/{distribution}[{extra}]"]
