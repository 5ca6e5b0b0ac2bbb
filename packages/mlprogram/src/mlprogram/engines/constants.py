"""Constants, decompressed and widened once however many loaded functions use them."""

from collections.abc import Hashable
from functools import partial
from weakref import WeakValueDictionary

import numpy as np

from mlprogram import ops
from mlprogram.arrays import Array, compute_dtype, widen
from mlprogram.engines.rounding import round_quickly
from mlprogram.reader.program import Constant, Function, Op

_loaded: WeakValueDictionary[Hashable, Array] = WeakValueDictionary()


def materialize(constant: Constant) -> Array:
    """A constant in its compute dtype. The array is shared, so it is read-only."""
    array = _loaded.get(constant.key)
    if array is None:
        array = constant.read()
        if array.dtype == np.float16:
            array = widen(array)
        array = array.astype(compute_dtype(constant.type.dtype), copy=False)
        array.flags.writeable = False
        _loaded[constant.key] = array
    return array


def find_constants(function: Function) -> dict[str, Constant]:
    """The value of every `const` and `constexpr_*` output, by name. Nothing is read yet."""
    constants: dict[str, Constant] = {}
    for op in (op for op in function.body.walk() if op.is_constant):
        sources = {
            name: constants[argument] if isinstance(argument, str) else argument
            for name, (argument,) in sorted(op.inputs.items())
        }
        for index, output in enumerate(op.outputs):
            if op.type == "const":
                constants[output.name] = sources["val"]
            else:
                origin = tuple((name, source.key) for name, source in sources.items())
                key = (op.type, index, output.type, origin)
                read = partial(_decompress, op, function.opset, sources, index)
                constants[output.name] = Constant(output.type, key, read)
    return constants


def _decompress(op: Op, opset: int, sources: dict[str, Constant], index: int) -> Array:
    handler = ops.HANDLERS[op.type]
    arguments = {name: handler.convert(name, [materialize(s)]) for name, s in sources.items()}
    dense, declared = handler.run(arguments, ops.Context(op, opset))[index], op.outputs[index].type
    if dense.shape != declared.shape:
        raise ValueError(f"{op.name!r} decompresses to the wrong shape, {list(dense.shape)}")
    # A scaled integer may fall between two fp16 values. A palette's entries never do.
    is_inexact = declared.dtype == "float16" and "scale" in sources
    return round_quickly(dense) if is_inexact else dense
