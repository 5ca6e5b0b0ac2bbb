"""A `.mlmodelc`: the program as text, beside its package's weights. Apple does not document it."""

from pathlib import Path


def is_compiled(path: Path) -> bool:
    return path.suffix == ".mlmodelc"
