"""The few things that Apple's compiler changes in a program before it prints it."""

import hashlib
import json
from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping
from typing import Any

from mlprogram.reader.mlmodelc import layout
from mlprogram.reader.mlmodelc.attributes import build_info
from mlprogram.reader.mlmodelc.values import ValueParser
from mlprogram.reader.mlpackage import proto
from mlprogram.reader.mlpackage.package import Package
from mlprogram.reader.signature import Feature, Signature

_FIRST_NEW_STYLE = 9  # the specification version of iOS 18
_SHAPES = "dict<string, tensor<int32, [?]>>"


def text_version(package: Package) -> str:
    return "1.3" if package.description.specification_version >= _FIRST_NEW_STYLE else "1.0"


def program_attributes(package: Package, version: str) -> Any:
    """The package's own list of tools, and this compiler's version under its own name."""
    tools = build_info(package.spec.mlProgram.attributes)
    tools = {key: each for key, each in tools.items() if not key.startswith(layout.APPLE_COMPILER)}
    tools[f"{layout.OUR_COMPILER}-version"] = version
    attributes = proto.module("MIL").Program().attributes
    entries = _dictionary({key: json.dumps(each) for key, each in tools.items()})
    _set(attributes[layout.BUILD_INFO], f"dict<string, string>({entries})")
    return attributes


def rewritten(package: Package, name: str) -> Any:
    """A copy of a function's message, as it is to be printed."""
    function = proto.module("MIL").Function()
    function.CopyFrom(package.message(name))
    block = function.block_specializations[function.opset]
    if twice := repeated_names(block):
        _rename(block, ChainMap(), twice, Counter())
    constants: dict[str, Any] = {}
    for op in proto.walk(block):
        if op.type == "const":
            constants[op.outputs[0].name] = op
        elif op.type.startswith("constexpr_"):
            for operand in _operands(op):
                if operand.name in constants:
                    operand.value.CopyFrom(constants[operand.name].attributes["val"])
        elif op.type == "resample" and function.opset != "CoreML5":
            for key, usual in layout.RESAMPLE_EXTRAS.items():
                if key not in op.inputs:
                    _set(op.inputs[key].arguments.add().value, f'string("{usual}")')
    signature = package.description.functions[name]
    _add_defaults(function, signature)
    _add_shapes(function, signature, hashed=text_version(package) != "1.0")
    return function


def declared_names(block: Any) -> Iterator[str]:
    for op in proto.walk(block):
        yield from (each.name for each in op.outputs)
        yield from (each.name for inner in op.blocks for each in inner.inputs)


def repeated_names(block: Any) -> set[str]:
    """Such as a loop's parameters, which both of its blocks declare."""
    if not any(op.blocks for op in block.operations):
        return set()
    return {name for name, count in Counter(declared_names(block)).items() if count > 1}


def _rename(block: Any, outer: ChainMap[str, str], twice: set[str], seen: Counter[str]) -> None:
    """Each declaration of a repeated name gains `_0`, `_1` and so on."""
    scope = outer.new_child()

    def declare(variables: Any) -> None:
        for variable in variables:
            if (name := variable.name) in twice:
                variable.name = scope[name] = f"{name}_{seen[name]}"
                seen[name] += 1

    declare(block.inputs)
    for op in block.operations:
        for operand in _operands(op):
            if operand.name in scope:
                operand.name = scope[operand.name]
        for inner in op.blocks:
            _rename(inner, scope, twice, seen)
        declare(op.outputs)
    block.outputs[:] = [scope.get(name, name) for name in block.outputs]


def _operands(op: Any) -> Iterator[Any]:
    return (operand for argument in op.inputs.values() for operand in argument.arguments)


def _add_defaults(function: Any, signature: Signature) -> None:
    inputs = signature.inputs.items()
    if defaults := {name: repr(each.default) for name, each in inputs if each.optional}:
        text = f"dict<string, fp32>({_dictionary(defaults)})"
        _set(function.attributes[layout.DEFAULT_VALUES], text)


def _add_shapes(function: Any, signature: Signature, *, hashed: bool) -> None:
    inputs = {name: _as_tensor(each) for name, each in sorted(signature.inputs.items())}
    flexible = {name: each for name, each in inputs.items() if each.ranges or each.enumerated}
    if not flexible:
        return
    defaults = _dictionary({name: json.dumps(each.shape) for name, each in flexible.items()})
    if count := max(len(each.enumerated) for each in flexible.values()):
        label, type, entries = "EnumeratedShapes", _SHAPES, {}
        for index in range(count):  # inputs pair up by position, and fixed ones join each case
            case = {
                name: (each.enumerated[index] if each.enumerated else each.shape) or ()
                for name, each in inputs.items()
            }
            shapes = {name: json.dumps(shape) for name, shape in case.items()}
            entries[_case_key(case, hashed=hashed)] = _dictionary(shapes)
    else:
        label, type = "RangeDims", "list<tensor<int32, [2]>, ?>"
        entries = {
            name: json.dumps([(low, -1 if high is None else high) for low, high in each.ranges])
            for name, each in flexible.items()
        }
    _set(
        function.attributes[layout.FLEXIBLE_SHAPES],
        f"tuple<tuple<string, {_SHAPES}>, tuple<string, dict<string, {type}>>>"
        f'((("DefaultShapes", {defaults}), ("{label}", {_dictionary(entries)})))',
    )


def _as_tensor(feature: Feature) -> Feature:
    """To the program, an image is [1, channels, height, width]."""
    if feature.dtype != "image":
        return feature
    channels = 3 if feature.color in ("rgb", "bgr") else 1
    return Feature(
        dtype="image",
        shape=(1, channels, *(feature.shape or ())),
        ranges=((1, 1), (channels, channels), *feature.ranges) if feature.ranges else (),
        enumerated=tuple((1, channels, *size) for size in feature.enumerated),
    )


def _case_key(case: Mapping[str, tuple[int, ...]], *, hashed: bool) -> str:
    parts = (part for name, shape in case.items() for part in (name, *(1, 1, 1, 1, 1, *shape)[-5:]))
    key = "".join(f"{part}_" for part in parts)
    return hashlib.sha256(key.encode()).hexdigest()[:8] if hashed else key


def _dictionary(entries: Mapping[str, str]) -> str:
    pairs = (f"{{{json.dumps(key)}, {entries[key]}}}" for key in sorted(entries))
    return f"{{{', '.join(pairs)}}}"


def _set(value: Any, text: str) -> None:
    """The text is much the shortest way to spell out a nested message."""
    ValueParser(text, "a compiled model's attribute").value(value)
