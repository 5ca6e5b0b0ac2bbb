"""What a program's text says of itself: its compiler, and failing all else its signatures."""

from dataclasses import replace
from typing import Any

from mlprogram.reader.mlmodelc import layout
from mlprogram.reader.mlmodelc.tensors import dtype_name, unpack
from mlprogram.reader.signature import Feature, Signature


def plain(value: Any, type: Any = None) -> Any:
    """An attribute as Python objects. A tensor is a scalar or a flat tuple."""
    type, literal = value.type if type is None else type, value.immediateValue
    match type.WhichOneof("type"):
        case "dictionaryType":
            key, held = type.dictionaryType.keyType, type.dictionaryType.valueType
            return {plain(p.key, key): plain(p.value, held) for p in literal.dictionary.values}
        case "tupleType":
            return tuple(map(plain, literal.tuple.values, type.tupleType.types))
        case "listType":
            return tuple(plain(item, type.listType.type) for item in literal.list.values)
    values = tuple(unpack(literal.tensor, dtype_name(type.tensorType.dataType), None))
    return values if type.tensorType.rank or not values else values[0]


def build_info(attributes: Any) -> dict[str, str]:
    """The tools that made a program, each with its version."""
    if layout.BUILD_INFO not in attributes:
        return {}
    pairs = attributes[layout.BUILD_INFO].immediateValue.dictionary.values
    return {text_of(pair.key): text_of(pair.value) for pair in pairs}


def text_of(value: Any) -> str:
    return "".join(value.immediateValue.tensor.strings.values)


def signature_of(function: Any) -> Signature:
    """Images are not told from arrays here. Raises what a malformed attribute leads to."""
    block = function.block_specializations[function.opset]
    types = {each.name: each.type for each in function.inputs}
    states = {name: each for name, each in types.items() if each.HasField("stateType")}
    inputs = {name: _feature(each) for name, each in types.items() if name not in states}
    types |= {each.name: each.type for op in block.operations for each in op.outputs}

    attributes = {name: plain(value) for name, value in function.attributes.items()}
    flexible = dict(attributes.get(layout.FLEXIBLE_SHAPES, ()))
    for name, shape in flexible.get("DefaultShapes", {}).items():
        ranges = flexible.get("RangeDims", {}).get(name, ())
        cases = flexible.get("EnumeratedShapes", {}).values()
        inputs[name] = replace(
            inputs[name],
            shape=tuple(map(int, shape)),
            ranges=tuple((int(low), None if high < 0 else int(high)) for low, high in ranges),
            enumerated=tuple(tuple(map(int, case[name])) for case in cases),
        )
    for name, default in attributes.get(layout.DEFAULT_VALUES, {}).items():
        inputs[name] = replace(inputs[name], optional=True, default=float(default))
    return Signature(
        inputs=inputs,
        outputs={name: _feature(types[name]) for name in block.outputs},
        states={name: _feature(each.stateType.wrappedType) for name, each in states.items()},
    )


def _feature(type: Any) -> Feature:
    axes = type.tensorType.dimensions
    is_fixed = all(axis.HasField("constant") for axis in axes)
    return Feature(
        dtype=dtype_name(type.tensorType.dataType).replace("fp", "float"),
        shape=(tuple(axis.constant.size for axis in axes) or (1,)) if is_fixed else None,
    )
