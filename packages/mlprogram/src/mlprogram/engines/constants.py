"""Constants, decompressed and widened once however many loaded functions use them."""

from collections.abc import Hashable
from functools import partial
from weakref import WeakValueDictionary

from mlprogram import ops
from mlprogram.arrays import Array, compute_dtype
from mlprogram.reader.program import Constant, Function, Op

_loaded: WeakValueDictionary[Hashable, Array] = WeakValueDictionary()


def materialize(constant: Constant) -> Array:
    """A constant in its compute dtype. The array is shared, so it is read-only."""
    array = _loaded.get(constant.key)
    if array is None:
        array = constant.read().astype(compute_dtype(constant.type.dtype), copy=False)
        array.flags.writeable = False
        _loaded[constant.key] = array
    return array


def is_constant(op: Op) -> bool:
    return op.type == "const" or op.type.startswith("constexpr_")


def find_constants(function: Function) -> dict[str, Constant]:
    """The value of every `const` and `constexpr_*` output, by name. Nothing is read yet."""
    constants: dict[str, Constant] = {}
    for op in filter(is_constant, function.body.walk()):
        sources = {
            name: constants[argument] if isinstance(argument, str) else argument
            for name, (argument,) in sorted(op.inputs.items())
        }
        for index, output in enumerate(op.outputs):
            if op.type == "const":
                constants[output.name] = sources["val"]
            else:
                key = (op.type, index, *((name, source.key) for name, source in sources.items()))
                read = partial(_decompress, op, function.opset, sources, index)
                constants[output.name] = Constant(output.type, key, read)
    return constants


def _decompress(op: Op, opset: int, sources: dict[str, Constant], index: int) -> Array:
    handler = ops.HANDLERS[op.type]
    arguments = {name: handler.convert(name, [materialize(s)]) for name, s in sources.items()}
    return handler.run(arguments, ops.Context(op, opset))[index]
