"""Which installed package runs a bundle, or how to install the one that would."""

import json
import shlex
import sys
from collections.abc import Collection
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from bundle_spec import BundleError
from coreml_model_kit.errors import InstallError

GROUP = "coreml_serve.runtimes"

_OURS = ("llm-coreml", "gemma-ru-coreml", "moss-tts-coreml", "omnivoice-coreml")
# The two published speech bundles have no bundle.json to name their tools.
_PUBLISHED = {"GlobalDecoder.ml": "moss-tts-coreml", "omnivoice.json": "omnivoice-coreml"}


def find(where: object, tools: Collection[str], files: Collection[str]) -> str:
    """The name of an entry point, for a bundle that these `tools` built."""
    names = tools or [
        name for start, name in _PUBLISHED.items() if any(path.startswith(start) for path in files)
    ]
    if installed := metadata.entry_points(group=GROUP).names.intersection(names):
        return min(installed)
    if missing := set(_OURS).intersection(names):
        raise InstallError(f"{where}: this needs {min(missing)}. Run: {_install(min(missing))}")
    raise BundleError(f"{where}: expected a bundle from one of {', '.join(_OURS)}.")


def _install(package: str) -> str:
    """From wherever this package came. Ours are on no index, where the name may be a stranger's."""
    origin = json.loads(metadata.distribution("coreml-serve").read_text("direct_url.json") or "{}")
    place = Path(url2pathname(urlsplit(origin.get("url", "")).path))
    if "vcs_info" in origin:
        commit = origin["vcs_info"]["commit_id"]
        source = [f"{package} @ git+{origin['url']}@{commit}#subdirectory=packages/{package}"]
    elif "dir_info" in origin:
        source = ["--editable"] * origin["dir_info"].get("editable", False)
        source.append(str(place.with_name(package)))
    else:
        wheels = place.parent.glob(f"{package.replace('-', '_')}-*.whl") if origin else ()
        source = [str(max(wheels, default=f"./packages/{package}"))]
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *source])
