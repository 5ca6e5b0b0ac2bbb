"""The functions and signatures of a model, in either format."""

from typing import Any

from mlprogram.reader.mlpackage.package import Package
from mlprogram.reader.program import Constant
from mlprogram.reader.signature import Description
from mlprogram.types import ModelSource


def describe(path: ModelSource, *, check: bool = False) -> Description:
    """Read the functions and signatures of a `.mlpackage` or a `.mlmodelc`.

    With `check`, also read the whole program, so that damage to it or its weights is an error.
    """
    package = Package(path)
    if check:
        package.check()
    return package.description


def class_labels(path: ModelSource, function: str) -> list[Any]:
    """A classifier's labels, in the order of its scores. Core ML gives them in no order."""
    ops = list(Package(path).function(function).body.walk())
    classes = [op.inputs["classes"][0] for op in ops if op.type == "classify"]
    values = {op.outputs[0].name: op.inputs["val"][0] for op in ops if op.type == "const"}
    constants = (values.get(each) if isinstance(each, str) else each for each in classes)
    return next((each.read().tolist() for each in constants if isinstance(each, Constant)), [])
