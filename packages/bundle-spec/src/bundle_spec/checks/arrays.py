"""A call's arrays, as a person saves them."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from bundle_spec.errors import FileError
from bundle_spec.paths import user_path
from mlprogram.types import Array


def read_arrays(path: Path) -> dict[str, Array]:
    with user_path(path).open("rb") as file:
        try:
            arrays = dict(np.lib.npyio.NpzFile(file))
        except (ValueError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error) as error:
            raise FileError(
                f"{path}: expected arrays of numbers, as np.savez(path, name=array) writes them "
                f"({error})."
            ) from error
    # An archiver may have added files of its own, which come as bytes.
    return {name: each for name, each in arrays.items() if isinstance(each, np.ndarray)}
