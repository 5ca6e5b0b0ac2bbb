"""Saves a package again with other programs in it.

The protobuf is edited, and not written anew, so all that this project does not read survives.
"""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mlprogram.reader.mlpackage import proto
from mlprogram.reader.mlpackage.package import Package
from mlprogram.reader.program import Constant, EditedOp, Function, Op, Type
from mlprogram.writer.weights import WeightWriter

_FIELDS = {"string": "strings", "bool": "bools", "int32": "ints", "float32": "floats"}


def write_package(
    package: Package, edits: Mapping[str, tuple[Function, Function]], destination: Path
) -> None:
    """`edits` has each changed function as it was read, and as it is now.

    `destination` is a new folder, which appears whole or not at all.
    """
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".write-") as scratch:
        copy = Path(scratch, "model")
        model_file = copy / package.model_file.relative_to(package.path)
        rewritten = [package.model_file.parent / name for name in package.weight_files if edits]
        # Files are copied with neither their links nor their modes: the Hub's cache is read-only.
        for file in package.path.rglob("*"):
            target = copy / file.relative_to(package.path)
            (target if file.is_dir() else target.parent).mkdir(parents=True, exist_ok=True)
            if not file.is_dir() and file not in rewritten:
                shutil.copyfile(file, target)
        if edits:
            with WeightWriter(package, model_file.parent) as weights:
                spec = _Encoder(weights).model(package, edits)
            model_file.write_bytes(spec.SerializeToString(deterministic=True))
        copy.rename(destination)


class _Encoder:
    def __init__(self, weights: WeightWriter) -> None:
        self._weights = weights
        self._new: dict[str, Constant] = {}

    def model(self, package: Package, edits: Mapping[str, tuple[Function, Function]]) -> Any:
        spec = proto.module("Model").Model()
        spec.CopyFrom(package.spec)
        for name, (before, after) in edits.items():
            messages = dict(
                zip(before.body.ops, _body(package.message(name)).operations, strict=True)
            )
            body = _body(spec.mlProgram.functions[name])
            del body.operations[:]
            for op in after.body.ops:
                self._op(body.operations.add(), op, messages)
        # Only the weights that are still named are written, and each of them once.
        for name in sorted(spec.mlProgram.functions):
            for place in _blob_places(spec.mlProgram.functions[name]):
                if new := self._new.get(place.fileName):
                    place.fileName, place.offset = self._weights.add(new)
                else:
                    place.offset = self._weights.copy(place.fileName, place.offset)
        return spec

    def _op(self, message: Any, op: Op, messages: Mapping[Op, Any]) -> None:
        origin = op.origin if isinstance(op, EditedOp) else op
        if origin in messages:
            message.CopyFrom(messages[origin])
            if op is origin:
                return
        known = origin.inputs if origin in messages else {}
        message.type = op.type
        name = message.attributes["name"]
        self._type(name.type, Type("string", ()))
        name.immediateValue.tensor.strings.values[:] = [op.name]
        for parameter, arguments in op.inputs.items():
            if arguments == known.get(parameter):
                continue
            if op.type == "const" or parameter in message.attributes:
                self._constant(message.attributes[parameter], arguments[0])
                continue
            bindings = message.inputs[parameter].arguments
            del bindings[:]
            for argument in arguments:
                if isinstance(argument, str):
                    bindings.add(name=argument)
                else:
                    self._constant(bindings.add().value, argument)
        if origin not in messages or op.outputs != origin.outputs:
            del message.outputs[:]
            for output in op.outputs:
                self._type(message.outputs.add(name=output.name).type, output.type)

    def _constant(self, message: Any, constant: Any) -> None:
        message.Clear()
        self._type(message.type, constant.type)
        if constant.is_stored:  # it gets its place once the whole program is known
            message.blobFileValue.fileName = ticket = f"new weight {len(self._new)}"
            self._new[ticket] = constant
        elif field := _FIELDS.get(constant.type.dtype):
            values = getattr(message.immediateValue.tensor, field)
            values.SetInParent()
            values.values.extend(constant.read().reshape(-1).tolist())
        else:
            message.immediateValue.tensor.bytes.values = constant.read().tobytes()

    def _type(self, message: Any, type: Type) -> None:
        tensor = message.tensorType
        tensor.dataType = proto.module("MIL").DataType.Value(type.dtype.upper())
        tensor.rank = -1 if type.shape is None else len(type.shape)
        del tensor.dimensions[:]
        for size in type.shape or ():
            if size is None:
                tensor.dimensions.add().unknown.SetInParent()
            else:
                tensor.dimensions.add().constant.size = size


def _body(function: Any) -> Any:
    return function.block_specializations[function.opset]


def _blob_places(function: Any) -> Iterator[Any]:
    blocks = function.block_specializations
    for opset in sorted(blocks):
        for op in proto.walk(blocks[opset]):
            values = [op.attributes[key] for key in sorted(op.attributes)]
            values += (each.value for key in sorted(op.inputs) for each in op.inputs[key].arguments)
            yield from (each.blobFileValue for each in values if each.HasField("blobFileValue"))
