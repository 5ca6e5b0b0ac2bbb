"""Core ML's protobuf classes, without the rest of coremltools.

`import coremltools.proto` takes seconds, since it imports the converters and torch. The generated
modules import only each other, so they load alone under a private package name.
"""

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from mlprogram.errors import UnsupportedError

_PRIVATE_NAME = "_mlprogram_proto"


@cache
def module(name: str) -> ModuleType:
    """The classes generated from `<name>.proto`, such as `Model` or `MIL`."""
    if _PRIVATE_NAME not in sys.modules:
        spec = importlib.util.find_spec("coremltools")
        if spec is None or spec.origin is None:
            raise UnsupportedError("coremltools is not installed. Install coremltools==9.0.")
        package = ModuleType(_PRIVATE_NAME)
        package.__path__ = [str(Path(spec.origin).parent / "proto")]
        sys.modules[_PRIVATE_NAME] = package
    return importlib.import_module(f"{_PRIVATE_NAME}.{name}_pb2")


def walk(block: Any) -> Iterator[Any]:
    """Every `Operation` of a `Block` in order, those in nested blocks too."""
    for op in block.operations:
        yield op
        for inner in op.blocks:
            yield from walk(inner)
