"""What the portable compiler will not write. A guess would first show as a failure on a device."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from mlprogram.analysis.dataflow import reading
from mlprogram.analysis.lint.registry import CHECKS, Subject
from mlprogram.errors import PackageError, UnsupportedError
from mlprogram.reader.mlmodelc import layout
from mlprogram.reader.mlmodelc.attributes import build_info
from mlprogram.reader.mlmodelc.scanner import NAME
from mlprogram.reader.mlmodelc.tensors import dtype_numbers
from mlprogram.reader.mlpackage import proto
from mlprogram.reader.mlpackage.package import Package
from mlprogram.reader.program import Constant, Type
from mlprogram.reader.signature import Signature
from mlprogram.writer.opsets import release_of
from mlprogram.writer.rewrites import declared_names, repeated_names

_SPECIFICATIONS = range(6, 10)
_UNSEEN_DTYPES = ("int64", "float64")
_ARRAY_DTYPES = ("float16", "float32", "float64", "int32")
_KEYWORDS = {"program", "func", "tensor", "list", "dict", "tuple", "state", "true", "false"}
_NAME = re.compile(NAME)
_PLAIN_TEXT = re.compile(r"[ !#-\[\]-~]*")  # printable ASCII that needs no escape
_WEIGHT_FILE = re.compile(r"weights/\w[\w.-]*", re.ASCII)


def check_model(package: Package) -> None:
    _refuse_unseen(package, _unseen_in_model(package))


def check_function(package: Package, subject: Subject) -> None:
    function = subject.function
    with reading(package.path, function.name):
        for problem in _invalid(subject):
            raise PackageError(
                f"{package.path}: function {function.name!r} is one that Core ML refuses: {problem}"
            )
    _refuse_unseen(package, _unseen_in_signature(subject.signature))
    _refuse_unseen(package, _unseen_in_function(subject))
    _refuse_unseen(package, _unseen_in_message(package.message(function.name)))
    odd = (name for name in package.weight_files if not _WEIGHT_FILE.fullmatch(name))
    _refuse_unseen(package, (f"the weight file {name!r}" for name in odd))


def _refuse_unseen(package: Package, forms: Iterator[str]) -> None:
    for form in forms:
        raise UnsupportedError(
            f"{package.path}: it is not known how Apple's compiler writes {form}. "
            "Compile it on a Mac with Xcode."
        )


def _invalid(subject: Subject) -> Iterator[str]:
    opset = subject.function.opset
    for op in subject.function.body.walk():
        if release_of(op.type, opset) is None:
            yield f"iOS {opset + 10} has no op {op.type!r}."
    for id, check in CHECKS.items():
        if check.rule.severity == "error" or id == "load-mixed-shapes":
            for hit in check.find(subject):
                place = f"{hit.tensor}: " if hit.tensor else ""
                yield f"{check.rule.message} ({place}{hit.found}) [{id}]. {check.rule.cure}"


def _unseen_in_model(package: Package) -> Iterator[str]:
    spec, program = package.spec, package.spec.mlProgram
    if (version := spec.specificationVersion) not in _SPECIFICATIONS:
        yield f"specification version {version}{' (iOS 26)' * (version == 10)}"
    if any(each.predictedFeatureName for each in (spec.description, *spec.description.functions)):
        yield "a classifier"
    if spec.isUpdatable:
        yield "an updatable model"
    if set(program.functions) - set(package.description.functions):
        yield "a function that the model's description lacks"
    yield from (f"the attribute {k!r}" for k in program.attributes if k != layout.BUILD_INFO)
    for pair in build_info(program.attributes).items():
        yield from (f"the text {text!r}" for text in pair if not _PLAIN_TEXT.fullmatch(text))


def _unseen_in_signature(signature: Signature) -> Iterator[str]:
    for name, feature in (*signature.inputs.items(), *signature.outputs.items()):
        if feature.dtype not in _ARRAY_DTYPES and feature.color is None:
            yield f"a feature of type {feature.dtype}, as {name!r} is"
    inputs = signature.inputs.values()
    for name, feature in signature.inputs.items():
        if (feature.ranges or feature.enumerated) and feature.shape is None:
            yield f"a flexible input with no default shape, as {name!r} is"
        if feature.optional and not _is_short_decimal(feature.default):
            yield f"the default value {feature.default}"
    if counts := {len(feature.enumerated) for feature in inputs} - {0}:
        if signature.states:
            yield "enumerated shapes beside a state"
        if len(counts) > 1 or any(feature.ranges for feature in inputs):
            yield "enumerated shapes beside a range, or beside a list of another length"


def _is_short_decimal(value: float) -> bool:
    """Whether six digits, with no exponent, give a value back."""
    text = f"{value:g}"
    return bool(re.fullmatch(r"-?[\d.]+", text) and np.float32(text) == np.float32(value))


def _unseen_in_function(subject: Subject) -> Iterator[str]:
    body = subject.function.body
    variables, texts = list(body.inputs), set()
    types: set[Type] = set()
    for op in body.walk():
        variables += op.outputs
        variables += (each for block in op.blocks for each in block.inputs)
        texts.add(op.name)
        for argument in (each for arguments in op.inputs.values() for each in arguments):
            if isinstance(argument, Constant):
                types.add(type := argument.type)
                if type.kind != "tensor" or 0 in (type.shape or ()):
                    yield f"a constant that is empty or a list, as {op.name!r} has"
                elif type.dtype == "string":
                    texts.update(argument.read().reshape(-1).tolist())
    for name in (subject.function.name, *(each.name for each in variables)):
        if not _NAME.fullmatch(name) or name in _KEYWORDS or name in dtype_numbers():
            yield f"the name {name!r}"
    yield from (f"the text {text!r}" for text in sorted(texts) if not _PLAIN_TEXT.fullmatch(text))
    for type in types.union(each.type for each in variables):
        if type.shape is None:
            yield "a tensor of unknown rank"
        if type.dtype in _UNSEEN_DTYPES or type.kind == "dictionary":
            yield f"a {type.kind} of {type.dtype}"


def _unseen_in_message(function: Any) -> Iterator[str]:
    block = function.block_specializations[function.opset]
    if len(function.block_specializations) > 1:
        yield "a function with a body for each of several opsets"
    yield from (f"the attribute {key!r}" for key in (*function.attributes, *block.attributes))
    for op in proto.walk(block):
        is_constant = op.type == "const" or op.type.startswith("constexpr_")
        for key in (*op.attributes, *op.inputs):
            if not _NAME.fullmatch(key) or not (is_constant or key == "name" or key in op.inputs):
                yield f"the attribute {key!r} of {op.type}"
    if twice := repeated_names(block):
        names = {*declared_names(block), *(each.name for each in function.inputs)}
        counts = Counter(declared_names(block))
        for name in sorted(twice):
            is_taken = any(f"{name}_{n}" in names for n in range(counts[name]))
            if is_taken or name in block.outputs:
                yield f"the name {name!r}, which is declared twice and cannot gain a number"
