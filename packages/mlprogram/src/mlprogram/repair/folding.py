"""Multiplies a constant by a power of two where that loses nothing, compressed or not."""

from collections import Counter
from collections.abc import Hashable, Iterator
from functools import cached_property, partial

import numpy as np

from mlprogram.dtypes import widen
from mlprogram.engines.numpy.rounding import round_quickly
from mlprogram.reader.program import Argument, Constant, Op, Variable
from mlprogram.repair.editing import Edit, derived
from mlprogram.types import Array

# The operand of each op that its values are proportional to.
_FACTORS = {
    "const": "val",
    "constexpr_affine_dequantize": "scale",
    "constexpr_blockwise_shift_scale": "scale",
    "constexpr_lut_to_dense": "lut",
}
_MOST_ERROR = 2.0**-12  # of the RMS: half of what one rounding to fp16 may do
_LEAST_WEIGHT = 2**14  # values. A smaller constant is not worth an op at every call


class Folder:
    def __init__(self, edit: Edit) -> None:
        self._edit = edit

    def fold(self, argument: Argument, exponent: int) -> str | None:
        """`argument * 2**exponent`, unless it would lose digits or store a weight twice."""
        op = self._edit.producer(argument)
        if op is None or op.type not in _FACTORS:
            return None
        (source,) = op.inputs[parameter := _FACTORS[op.type]]
        constant = self._edit.stored(source)
        if constant is None or not constant.type.dtype.startswith("float"):
            return None
        values = constant.read()
        is_shared = len(self._edit.readers[str(argument)]) > 1 or self._is_shared(constant)
        if (is_shared and values.size >= _LEAST_WEIGHT) or not _is_exact(values, exponent):
            return None
        factor: Argument = scaled(constant, exponent)
        if op.type != "const" and isinstance(source, str):
            factor = self._edit.constant(factor, "", named_after=source)
        result = Variable(self._edit.new_name(f"{argument}_scaled"), op.outputs[0].type)
        self._edit.keep(op, {parameter: [factor]}, [result])
        return result.name

    def _is_shared(self, constant: Constant) -> bool:
        return constant.key in self._edit.shared or self._uses[constant.key] > 1

    @cached_property
    def _uses(self) -> Counter[Hashable]:
        return Counter(stored_keys(self._edit.constant_ops))


def stored_keys(ops: list[Op] | Iterator[Op]) -> Iterator[Hashable]:
    arguments = (each for op in ops for bound in op.inputs.values() for each in bound)
    return (each.key for each in arguments if isinstance(each, Constant) and each.is_stored)


def scaled(constant: Constant, exponent: int) -> Constant:
    return derived(constant, ("scaled", exponent), partial(_times, exponent=exponent))


def _times(values: Array, exponent: int) -> Array:
    return (widen(values) if values.dtype == np.float16 else values) * np.float32(2.0**exponent)


def _is_exact(values: Array, exponent: int) -> bool:
    with np.errstate(all="ignore"):
        exact = _times(values, exponent)
        exact = exact[np.isfinite(exact)]
        error = round_quickly(exact) - exact
        return bool(np.linalg.norm(error) <= _MOST_ERROR * np.linalg.norm(exact))
