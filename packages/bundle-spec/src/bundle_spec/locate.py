"""From a command's BUNDLE argument to a folder."""

from pathlib import Path

from bundle_spec.errors import BundleError
from bundle_spec.hub.pulling import cached_copy
from bundle_spec.hub.remote import is_address
from bundle_spec.manifest import MANIFEST
from mlprogram.reader.package import StrPath


def locate(bundle: StrPath) -> Path:
    """A folder as it is, or for `owner/name[@revision]` a copy in the cache."""
    if is_on_hub(bundle):
        return cached_copy(str(bundle))
    path = Path(bundle).expanduser()
    if path.name == MANIFEST and path.is_file():
        return path.parent
    if not path.is_dir():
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
