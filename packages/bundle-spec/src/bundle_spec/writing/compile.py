"""Adds a `.mlmodelc` beside each of a bundle's packages. macOS with Xcode only."""

import logging
import re
from pathlib import Path, PurePosixPath
from typing import get_args

import mlprogram
from bundle_spec.errors import BundleError
from bundle_spec.paths import user_path
from bundle_spec.spec.manifest import Platform, path_in
from bundle_spec.spec.models import minimum_os, os_order
from bundle_spec.writing.draft import Draft
from bundle_spec.writing.transaction import edit
from mlprogram.internal import compile_package, require_macos
from mlprogram.types import StrPath

_log = logging.getLogger(__name__)


def compile_bundle(
    bundle: StrPath, *, platform: Platform = "ios", deployment_target: str | None = None
) -> list[str]:
    """Compile every package of a bundle's folder, and return the compiled models' paths in it.

    `deployment_target` defaults to the bundle's minimum OS, and a later one raises that minimum.
    If any package fails, the bundle is left as it was. A verified bundle stays verified.
    """
    require_macos("Compiling a bundle")
    with edit(bundle) as draft:
        return _compile(draft, user_path(bundle), platform, deployment_target)


def compile_graphs(
    draft: Draft, *, platform: Platform = "ios", deployment_target: str | None = None
) -> list[str]:
    """The same for the graphs of a bundle that is being created.

    Without macOS or Xcode it raises `mlprogram.UnsupportedError`, and the draft is unchanged.
    """
    require_macos("Compiling a bundle")
    return _compile(draft, draft.folder, platform, deployment_target)


def _compile(draft: Draft, root: Path, platform: Platform, version: str | None) -> list[str]:
    graphs, minimum_os = draft.manifest["graphs"], draft.manifest["minimum_os"]
    packages = {
        name: relative
        for name, graph in graphs.items()
        if (relative := graph["formats"].get("mlpackage"))
    }
    if not packages:
        raise BundleError(f"{root}: none of its graphs has a .mlpackage to compile.")
    if platform not in get_args(Platform):
        raise mlprogram.InputError(f"platform: expected ios or macos, found {platform!r}.")
    version = _full_version(minimum_os[platform] if version is None else version)
    for relative in packages.values():
        _check_package(path_in(root, relative), platform, version)

    compiled: list[str] = []
    for name, relative in packages.items():
        beside = str(PurePosixPath(relative).with_suffix(".mlmodelc"))
        destination = graphs[name]["formats"].get("mlmodelc", beside)
        if destination not in compiled:  # two graphs may share a package
            _log.info("Compiling %s for %s %s", relative, platform, version)
            package = path_in(root, relative)
            compile_package(package, draft.path(destination), target=(platform, version))
            compiled.append(destination)
        draft.add_compiled(name, destination)
    minimum_os[platform] = max(minimum_os[platform], version, key=os_order)
    return compiled


def _full_version(version: str) -> str:
    if not re.fullmatch(r"[0-9]+(\.[0-9]+){0,2}", version):
        raise mlprogram.InputError(
            f"deployment target: expected a version such as 18.0, found {version!r}."
        )
    return version if "." in version else f"{version}.0"


def _check_package(package: Path, platform: Platform, version: str) -> None:
    description = mlprogram.describe(package, check=True)
    needed = minimum_os(description.specification_version)[platform]
    if os_order(version) < os_order(needed):
        raise mlprogram.InputError(
            f"{package}: it needs {platform} {needed}, but the deployment target is {version}. "
            f"Use {needed} or later."
        )
