"""From a command's BUNDLE argument to a folder.

In the cache each commit has a folder of its own, which shares unchanged files with the last and is
safe to delete.
"""

from collections.abc import Collection
from pathlib import Path

from bundle_spec.errors import BundleError
from bundle_spec.hub.pull import FileListCheck, cached_copy
from bundle_spec.hub.remote import is_address
from bundle_spec.paths import user_path
from bundle_spec.spec.manifest import MANIFEST, model_folder
from bundle_spec.writing.transaction import recover
from mlprogram.internal import refuse_broken_link
from mlprogram.types import StrPath


def require_manifest(where: object, files: Collection[str]) -> None:
    raise BundleError(
        f"{where}: expected a bundle, but there is no {MANIFEST}. If it holds Core ML models, "
        f"`coreml-bundle pull {where} --out DIR` and `coreml-bundle init DIR` make one of it."
    )


def require_model(where: object, files: Collection[str]) -> None:
    if not any(map(model_folder, files)):
        raise BundleError(
            f"{where}: expected a bundle, but it has no {MANIFEST} and no Core ML model. "
            "If it is a checkpoint, build a bundle from it."
        )


def locate(bundle: StrPath, *, undeclared: FileListCheck = require_manifest) -> Path:
    """A folder as it is, or for `owner/name[@revision]` a copy in the cache.

    `undeclared` can refuse a repository that has no `bundle.json`, before anything is downloaded.
    """
    if is_on_hub(bundle):
        return cached_copy(str(bundle), undeclared)
    recover(path := user_path(bundle))
    if path.name == MANIFEST and path.is_file():
        return path.parent
    if path.suffix == ".mlmodel" and path.is_file():
        raise BundleError(
            f"{bundle}: expected a bundle or a .mlpackage, found a .mlmodel. If it lies in no "
            'package, convert the model again with convert_to="mlprogram".'
        )
    if not path.is_dir():
        refuse_broken_link(path)
        found = "it is a file" if path.exists() else "there is no such folder"
        raise BundleError(f"{bundle}: expected a bundle, but {found}.")
    if path.suffix in (".mlpackage", ".mlmodelc") and not (path / MANIFEST).exists():
        raise BundleError(
            f"{bundle}: expected a bundle, found one model. Give the folder it is in."
        )
    return path


def is_on_hub(bundle: StrPath) -> bool:
    """Where a folder `dist` exists, `dist/x` is a path: a typing error must not reach the Hub."""
    return (
        isinstance(bundle, str) and is_address(bundle) and not Path(bundle.split("/")[0]).is_dir()
    )
