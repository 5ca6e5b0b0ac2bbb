"""Paths as people type them."""

import os
from pathlib import Path


def user_path(path: str | os.PathLike[str]) -> Path:
    """With `~` expanded, which no shell does in `--out=~/x`. A name like `~draft.txt` stays."""
    return Path(os.path.expanduser(path))  # noqa: PTH111  (pathlib's would raise for that name)
