"""Weights in the form that their package stores them, read in place from its file if they can be.

Nothing is rounded to get there. Indices of fewer than 4 bits are widened to 4, and any other form
that the kernels cannot read is decompressed once, to fp16.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from mlprogram.dtypes import unpack_bits, widen
from mlprogram.engines.numpy.constants import Compressed, materialize
from mlprogram.engines.numpy.plan import Plan, Step
from mlprogram.engines.numpy.rounding import FP16_MAX
from mlprogram.reader.program import Constant, Op
from mlprogram.reader.weights import WeightFile
from mlprogram.types import Array, Shape

_PARAMETERS = {"conv": "weight", "gather": "x", "linear": "weight"}
"""The one operand of each op that may stay as stored. A table may be a head's weight too."""

_PALETTES = {2: "PAL4", 4: "PAL4", 8: "PAL4", 16: "PAL4", 64: "PAL6", 256: "PAL8"}
_INTEGERS = {"int4": "INT4", "int8": "INT8"}


@dataclass(frozen=True, eq=False)
class Weight:
    """`format` and `tables` are as in `kernels/matrix.h`. `file` is what `data` is mapped from."""

    constant: Constant
    shape: Shape
    format: str
    data: Array
    tables: Array | None = None
    file: WeightFile | None = None

    def values(self) -> Array:
        """In fp16 or fp32, for NumPy."""
        return self.data if self.format == "FP16" else self.constant.read()


class _Codes(NamedTuple):
    """How the kernels read a compressed weight, whose package has `bits` for each value."""

    format: str
    bits: int
    tables: Array


_loaded: WeakValueDictionary[Hashable, Weight] = WeakValueDictionary()


def read_constant(op: Op, parameter: str, constant: Constant) -> Weight | Array:
    """Equal weights are one, so a prefill and a decode package need only one of their files."""
    shape = tuple(size or 0 for size in constant.type.shape or ())
    is_narrow = constant.type.dtype == "float16"
    may_be_bfloat16 = constant.type.dtype == "float32" and op.type == "linear"
    if _PARAMETERS.get(op.type) != parameter or len(shape) < 2 or 0 in shape:
        return materialize(constant)
    if not (is_narrow or may_be_bfloat16):
        return materialize(constant)
    weight = _loaded.get(constant.key) or _compressed(constant, shape) or _dense(constant, shape)
    if weight is None:
        return materialize(constant)
    return _loaded.setdefault(weight.constant.key, weight)


def _dense(constant: Constant, shape: Shape) -> Weight | None:
    if constant.type.dtype == "float32":
        # From a bfloat16 checkpoint, the lower halves are all zero. Any other weight is left whole.
        halves = np.ascontiguousarray(materialize(constant)).reshape(-1).view(np.uint16)
        return None if halves[::2].any() else Weight(constant, shape, "BF16", halves[1::2].copy())
    if blob := constant.blob:
        data = blob.mapped().view(np.float16).reshape(shape)
        return Weight(constant, shape, "FP16", data, file=blob.file)
    return Weight(constant, shape, "FP16", np.ascontiguousarray(constant.read(), np.float16))


def _compressed(constant: Constant, shape: Shape) -> Weight | None:
    if not isinstance(constant, Compressed) or constant.op_type not in _READERS:
        return None
    parameter, reader = _READERS[constant.op_type]
    codes = constant.sources[parameter]
    if not codes.blob or not (found := reader(constant, codes, shape)):
        return None
    format, bits, tables = found
    count, width = math.prod(shape), int(format[-1])
    has_whole_rows = width * math.prod(shape[1:]) % 8 == 0
    if not has_whole_rows or codes.blob.size != math.ceil(bits * count / 8):
        return None
    if bits == width:
        return Weight(constant, shape, format, codes.blob.mapped(), tables, codes.blob.file)
    pairs = unpack_bits(codes.blob.read(), bits, count).view(np.uint16)
    return Weight(constant, shape, format, (pairs | pairs >> 4).astype(np.uint8), tables)


def _palettes(constant: Compressed, codes: Constant, shape: Shape) -> _Codes | None:
    """One for the tensor, or one for each group of rows, of values as short as fp16."""
    lut = materialize(constant.sources["lut"])
    if "shape" in constant.sources:  # before iOS 18
        stated = tuple(materialize(constant.sources["shape"]).tolist())
        lut = lut.reshape(*[1] * len(shape), -1, 1)
    else:
        stated = codes.type.shape or ()
    groups, entries = len(lut), lut.shape[-2]
    if (
        (stated, lut.ndim, lut.size) != (shape, len(shape) + 2, groups * entries)
        or entries not in _PALETTES
        or shape[0] % groups
        or (lut.view(np.uint32) & 0xFF).any()
    ):
        return None
    whole = np.pad(lut.reshape(groups, entries), [(0, 0), (0, max(16 - entries, 0))]).view(np.uint8)
    tables = np.concatenate([whole, *(whole[:, i::4] for i in (1, 2, 3))], axis=1)
    return _Codes(_PALETTES[entries], entries.bit_length() - 1, tables)


def _scales(constant: Compressed, codes: Constant, shape: Shape) -> _Codes | None:
    """One for the tensor, or one for each row, with no offset and no value past fp16's range."""
    sources = constant.sources
    scale, offset = materialize(sources["scale"]), sources.get("offset", sources.get("zero_point"))
    if "axis" in sources and materialize(sources["axis"]) % len(shape) and scale.size > 1:
        return None
    if (
        (constant.type.dtype, sources["scale"].type.dtype) != ("float16", "float16")
        or (codes.type.dtype not in _INTEGERS or codes.type.shape != shape)
        or (scale.size != 1 and (len(scale), scale.size) != (shape[0], shape[0]))
        or (offset and materialize(offset).any())
        or not np.abs(scale).max() * 128 <= FP16_MAX
    ):
        return None
    format = _INTEGERS[codes.type.dtype]
    return _Codes(format, int(format[-1]), np.broadcast_to(scale.reshape(-1), shape[:1]).copy())


_READERS = {
    "constexpr_affine_dequantize": ("quantized_data", _scales),
    "constexpr_blockwise_shift_scale": ("data", _scales),
    "constexpr_lut_to_dense": ("indices", _palettes),
}


def mapped_files(plan: Plan) -> set[WeightFile]:
    given = (each for step in plan.steps for each in step.fixed.values())
    return {each.file for each in given if isinstance(each, Weight) and each.file}


def for_numpy(plan: Plan) -> Plan:
    """Makes NumPy's handlers widen a weight at each call, so that no wide copy is kept."""
    return replace(plan, steps=tuple(map(_widening, plan.steps)))


def _widening(step: Step) -> Step:
    if step.handler is None or step.op.type not in _PARAMETERS:
        return step
    function = partial(_call_widened, step.handler.function)
    return replace(step, handler=replace(step.handler, function=function))


def _call_widened(function: Callable[..., Any], **arguments: Any) -> Any:
    return function(**{name: _for_numpy(name, each) for name, each in arguments.items()})


def _for_numpy(parameter: str, argument: Any) -> Any:
    """A lookup widens only the rows that it takes."""
    if not isinstance(argument, Weight):
        return argument
    values = argument.values()
    return widen(values) if parameter == "weight" and values.dtype == np.float16 else values
