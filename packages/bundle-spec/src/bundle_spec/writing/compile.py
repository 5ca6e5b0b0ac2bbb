"""Adds a `.mlmodelc` beside each of a bundle's packages."""

import filecmp
import re
from pathlib import Path, PurePosixPath
from typing import get_args

import mlprogram
from bundle_spec.errors import BundleError
from bundle_spec.paths import user_path
from bundle_spec.progress import tracked
from bundle_spec.spec.manifest import MANIFEST, Compiler, Platform, path_in
from bundle_spec.spec.models import describe, measure_compiler, minimum_os, os_order
from bundle_spec.writing import atomic
from bundle_spec.writing.draft import Draft
from bundle_spec.writing.transaction import edit
from mlprogram import uses_core_ml
from mlprogram.internal import Package, compile_package, require_macos, write_compiled
from mlprogram.types import StrPath


def compile_bundle(
    bundle: StrPath,
    *,
    platform: Platform = "ios",
    deployment_target: str | None = None,
    compiler: Compiler = "auto",
) -> list[str]:
    """Compile every package of a bundle's folder, and return the compiled models' paths in it.

    `auto` is Apple's compiler on a Mac, where it needs Xcode, and elsewhere the `portable` one.
    `deployment_target` defaults to the bundle's minimum OS, and a later one raises that minimum.
    If any package fails, the bundle is left as it was. A verified bundle stays verified.
    """
    uses_xcode = _uses_xcode(compiler)
    if (root := user_path(bundle)).suffix == ".mlpackage" and not (root / MANIFEST).exists():
        raise BundleError(
            f"{bundle}: expected a bundle, found one model. Run `coreml-bundle init` on the folder "
            "it is in, and compile that."
        )
    with edit(bundle) as draft:
        return _compile(draft, root, platform, deployment_target, uses_xcode)


def compile_graphs(draft: Draft, *, compiler: Compiler = "auto") -> list[str]:
    """Compile the graphs of a bundle that is being created, for its minimum iOS.

    If Apple's compiler is wanted and absent it raises `mlprogram.UnsupportedError`, and the draft
    is unchanged.
    """
    return _compile(draft, draft.folder, "ios", None, _uses_xcode(compiler))


def _uses_xcode(compiler: Compiler) -> bool:
    if compiler not in (choices := get_args(Compiler)):
        raise mlprogram.InputError(
            f"compiler: expected one of {', '.join(choices)}; found {compiler!r}."
        )
    if compiler == "apple":
        require_macos("Apple's compiler")
    return compiler != "portable" and uses_core_ml("auto")


def _compile(
    draft: Draft, root: Path, platform: Platform, version: str | None, uses_xcode: bool
) -> list[str]:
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
        _check_target(path_in(root, relative), platform, version)

    compiled: list[str] = []
    how = f"for {platform} {version}" if uses_xcode else "with the portable compiler"
    for name, relative in tracked(packages.items(), f"Compiling {how}"):
        beside = str(PurePosixPath(relative).with_suffix(".mlmodelc"))
        destination = graphs[name]["formats"].get("mlmodelc", beside)
        if destination not in compiled:  # two graphs may share a package
            package, model = path_in(root, relative), draft.path(destination)
            if uses_xcode:
                describe(package, check=True, whole=True)
                compile_package(package, model, target=(platform, version))
                _share_weights(package, model)
            else:
                write_compiled(package, model)
            compiled.append(destination)
        draft.add_compiled(name, destination)
        measure_compiler(graphs[name], draft.path(destination))
    minimum_os[platform] = max(minimum_os[platform], version, key=os_order)
    return compiled


def _share_weights(package: Path, compiled: Path) -> None:
    """Replace the copies that Apple's compiler makes of the weights with hard links."""
    folder = Package(package, weights_only=True).model_file.parent
    for copy in list(compiled.glob("weights/*")):
        original = folder / "weights" / copy.name
        if original.is_file() and filecmp.cmp(original, copy, shallow=False):
            copy.unlink()
            atomic.link_or_copy(original.resolve(), copy)


def _full_version(version: str) -> str:
    if not re.fullmatch(r"[0-9]+(\.[0-9]+){0,2}", version):
        raise mlprogram.InputError(
            f"deployment target: expected a version such as 18.0, found {version!r}."
        )
    return version if "." in version else f"{version}.0"


def _check_target(package: Path, platform: Platform, version: str) -> None:
    needed = minimum_os(describe(package).specification_version)[platform]
    if os_order(version) < os_order(needed):
        raise mlprogram.InputError(
            f"{package}: it needs {platform} {needed}, but the deployment target is {version}. "
            f"Use {needed} or later."
        )
