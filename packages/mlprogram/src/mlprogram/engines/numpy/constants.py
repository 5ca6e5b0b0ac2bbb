"""Constants, decompressed and widened once however many loaded functions use them."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from weakref import WeakValueDictionary

import numpy as np

from mlprogram import ops
from mlprogram.dtypes import compute_dtype, widen
from mlprogram.engines.numpy.rounding import round_quickly
from mlprogram.reader.program import Constant, Function, Op
from mlprogram.types import Array

_loaded: WeakValueDictionary[Hashable, Array] = WeakValueDictionary()


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Compressed(Constant):
    """What a `constexpr_*` op makes of its `sources`."""

    op_type: str
    sources: Mapping[str, Constant]


def shared(key: Hashable, make: Callable[[], Array]) -> Array:
    """One array for each key, for as long as anything uses it. So it is read-only."""
    array = _loaded.get(key)
    if array is None:
        array = _loaded[key] = make()
        array.flags.writeable = False
    return array


def materialize(constant: Constant) -> Array:
    """A constant in its compute dtype."""

    def widened() -> Array:
        array = constant.read()
        array = widen(array) if array.dtype == np.float16 else array
        return array.astype(compute_dtype(constant.type.dtype), copy=False)

    return shared(constant.key, widened)


def find_constants(function: Function, *, halves: bool = False) -> dict[str, Constant]:
    """The value of every `const` and `constexpr_*` output, by name. Nothing is read yet.

    With `halves`, an fp16 palette's weights are read as fp16, for a caller that keeps them so.
    """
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
                read = partial(_decompress, op, function.opset, sources, index, halves)
                constants[output.name] = Compressed(
                    output.type, key, read, op_type=op.type, sources=sources
                )
    return constants


def _decompress(
    op: Op, opset: int, sources: dict[str, Constant], index: int, halves: bool
) -> Array:
    handler, declared = ops.HANDLERS[op.type], op.outputs[index].type
    arguments = {name: handler.convert(name, [materialize(s)]) for name, s in sources.items()}
    if halves and op.type == "constexpr_lut_to_dense" and declared.dtype == "float16":
        dense = handler.function(**arguments | {"lut": arguments["lut"].astype(np.float16)})
    else:
        dense = handler.run(arguments, ops.Context(op, opset))[index]
    if dense.shape != declared.shape:
        raise ValueError(f"{op.name!r} decompresses to the wrong shape, {list(dense.shape)}")
    # A scaled integer may fall between two fp16 values. A palette's entries never do.
    is_inexact = declared.dtype == "float16" and "scale" in sources
    return round_quickly(dense) if is_inexact else dense
