"""The functions and signatures of a model, in either format."""

from pathlib import Path

from mlprogram.reader.mlmodelc import describe_compiled, is_compiled
from mlprogram.reader.mlpackage.package import Package
from mlprogram.reader.signature import Description
from mlprogram.types import StrPath


def describe(path: StrPath, *, check: bool = False) -> Description:
    """Read the functions and signatures of a `.mlpackage` or a `.mlmodelc`.

    With `check`, also read the whole program, so that damage to it or its weights is an error.
    """
    if is_compiled(Path(path)):
        return describe_compiled(Path(path), check=check)
    package = Package(path)
    if check:
        for name in package.description.functions:
            package.function(name)
    return package.description
