"""From the protobuf's MIL messages to the objects in `program`."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from mlprogram.dtypes import SUB_BYTE_BITS, storage_dtype, unpack_bits
from mlprogram.errors import UnsupportedError, damaged
from mlprogram.reader.mlpackage import proto
from mlprogram.reader.program import Argument, Block, Constant, Function, Op, Type, Variable
from mlprogram.reader.weights import AbsentWeightFile, Blob, WeightFile
from mlprogram.types import Array, Shape

_UNSUPPORTED_DTYPES = {"unused_type", "bfloat16", "float8e4m3fn", "float8e5m2"}
_MAX_RANK = 32  # NumPy's


@cache
def _dtype_names() -> dict[int, str]:
    return {number: name.lower() for name, number in proto.module("MIL").DataType.items()}


class ProtoReader:
    """Decodes the functions of the model file `where`. `weights` opens a blob file by name."""

    def __init__(self, where: str, weights: Callable[[str], WeightFile | AbsentWeightFile]) -> None:
        self._where = where
        self._weights = weights
        self._types: dict[bytes, Type] = {}

    def function(self, name: str, message: Any) -> Function:
        version = message.opset.removeprefix("CoreML")
        if not version.isdecimal() or message.opset not in message.block_specializations:
            raise damaged(
                self._where, f"function {name!r} has no body for its opset {message.opset!r}"
            )
        body = self._block(message.block_specializations[message.opset])
        inputs = tuple(map(self._variable, message.inputs))
        return Function(name, int(version), Block(inputs, body.ops, body.outputs))

    def _block(self, message: Any) -> Block:
        inputs = tuple(map(self._variable, message.inputs))
        return Block(inputs, tuple(map(self._op, message.operations)), tuple(message.outputs))

    def _op(self, message: Any) -> Op:
        inputs: dict[str, tuple[Argument, ...]] = {
            name: tuple(
                self._constant(binding.value) if binding.HasField("value") else binding.name
                for binding in argument.arguments
            )
            for name, argument in message.inputs.items()
        }
        outputs = tuple(map(self._variable, message.outputs))
        name = outputs[0].name if outputs else message.type
        for key, value in message.attributes.items():
            if key == "name":
                name = next(iter(value.immediateValue.tensor.strings.values), name)
            elif message.type == "const" or message.type.startswith("constexpr_"):
                inputs[key] = (self._constant(value),)
        return Op(message.type, name, inputs, outputs, tuple(map(self._block, message.blocks)))

    def _variable(self, message: Any) -> Variable:
        return Variable(message.name, self._type(message.type))

    def _type(self, message: Any) -> Type:
        """A program has few distinct types, so each is decoded once."""
        if (key := message.SerializeToString()) not in self._types:
            self._types[key] = self._new_type(message)
        return self._types[key]

    def _new_type(self, message: Any) -> Type:
        match message.WhichOneof("type"):
            case "tensorType":
                return self._tensor_type(message.tensorType)
            case "stateType":
                held = self._type(message.stateType.wrappedType)
                return Type(held.dtype, held.shape, "state")
            case "listType":
                held = self._type(message.listType.type)
                return Type(held.dtype, held.shape, "list")
            case "dictionaryType":
                return Type(self._type(message.dictionaryType.valueType).dtype, (), "dictionary")
            case other:
                raise damaged(self._where, f"a value has the unknown type {other}")

    def _tensor_type(self, message: Any) -> Type:
        dtype = _dtype_names().get(message.dataType, "unused_type")
        if dtype in _UNSUPPORTED_DTYPES:
            raise UnsupportedError(f"{self._where}: tensors of type {dtype} are not supported.")
        if message.rank < 0:
            return Type(dtype, None)
        sizes = (d.constant.size if d.HasField("constant") else None for d in message.dimensions)
        return Type(dtype, tuple(sizes))

    def _constant(self, message: Any) -> Constant:
        type = self._type(message.type)
        if type.kind == "list":
            items = [self._constant(item) for item in message.immediateValue.list.values]
            key = (type, *(item.key for item in items))
            return Constant(type, key, lambda: np.array([item.read() for item in items]))
        if type.shape is None or None in type.shape or len(type.shape) > _MAX_RANK:
            raise damaged(self._where, "a constant has no usable shape")
        shape = tuple(size for size in type.shape if size is not None)

        if message.HasField("blobFileValue"):
            file = self._weights(message.blobFileValue.fileName)
            if type.dtype == "string":
                raise damaged(self._where, "a string is said to lie in a weight file")
            blob = file.blob(message.blobFileValue.offset, _byte_size(type.dtype, shape))
            return Constant(
                type,
                (type, blob),
                lambda: _from_bytes(blob.read(), type.dtype, shape),
                is_stored=True,
                is_absent=isinstance(file, AbsentWeightFile),
                blob=blob if isinstance(blob, Blob) else None,
            )

        tensor = message.immediateValue.tensor
        field = tensor.WhichOneof("value")
        values: Any = getattr(tensor, field).values if field else ()
        expected = _byte_size(type.dtype, shape) if field == "bytes" else math.prod(shape)
        if len(values) != expected:
            raise damaged(
                self._where, f"a constant of shape {list(shape)} holds {len(values)} values"
            )
        is_text = type.dtype == "string"
        if field is not None and is_text != (field == "strings"):
            raise damaged(self._where, f"a constant of type {type.dtype} holds {field}")
        if field == "bytes":
            read = partial(_from_bytes, np.frombuffer(values, np.uint8), type.dtype, shape)
            return Constant(type, (type, values), read)
        values = tuple(values)
        read = partial(_from_values, values, type.dtype, shape)
        # The serialised form tells 0.0 from -0.0, which compare equal.
        return Constant(type, (type, tensor.SerializeToString()), read)


def _byte_size(dtype: str, shape: Shape) -> int:
    bits = SUB_BYTE_BITS.get(dtype) or 8 * storage_dtype(dtype).itemsize
    return (math.prod(shape) * bits + 7) // 8


def _from_bytes(data: Array, dtype: str, shape: Shape) -> Array:
    if dtype in SUB_BYTE_BITS:
        data = unpack_bits(data, SUB_BYTE_BITS[dtype], math.prod(shape), signed=dtype == "int4")
    return data.view(storage_dtype(dtype)).reshape(shape)


def _from_values(values: tuple[Any, ...], dtype: str, shape: Shape) -> Array:
    return np.array(values).astype(storage_dtype(dtype)).reshape(shape)
