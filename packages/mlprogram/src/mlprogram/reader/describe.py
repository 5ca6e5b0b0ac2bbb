"""The functions and signatures of a model, in either format."""

from mlprogram.reader.mlpackage.package import Package
from mlprogram.reader.signature import Description
from mlprogram.types import StrPath


def describe(path: StrPath, *, check: bool = False) -> Description:
    """Read the functions and signatures of a `.mlpackage` or a `.mlmodelc`.

    With `check`, also read the whole program, so that damage to it or its weights is an error.
    """
    package = Package(path)
    if check:
        package.check()
    return package.description
