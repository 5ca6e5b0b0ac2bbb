"""From a command's BUNDLE argument to a folder."""

from pathlib import Path

from bundle_spec.errors import BundleError
from mlprogram.reader.package import StrPath


def locate(bundle: StrPath) -> Path:
    path = Path(bundle).expanduser()
    if not path.is_dir():
        raise BundleError(f"{bundle}: expected a bundle, but there is no such folder.")
    return path
