"""A MIL variable that reads like a NumPy array, or outside a graph an array itself. No op changes
precision unless told to."""

from collections.abc import Sequence
from types import EllipsisType
from typing import Any, Literal, TypeAlias

import numpy as np

from coreml_model_kit.converter.compression.forms import Weight
from coreml_model_kit.converter.graph.builder import add_op, add_weight, mil
from mlprogram.types import Array

DType = Literal["fp16", "fp32", "int32", "bool"]
Operand: TypeAlias = "Tensor | Array | float"
Index: TypeAlias = int | slice | EllipsisType

NUMPY_DTYPES = {"fp16": np.float16, "fp32": np.float32, "int32": np.int32, "bool": np.bool_}
_DTYPES: dict[type, Any] = {kind: name for name, kind in NUMPY_DTYPES.items()}
_UNINDEXED = slice(None)  # an axis that an index leaves out, told from a `:` by its identity


def op(op_type: str, **arguments: Any) -> Any:
    """Any MIL op, with Tensors for variables. Returns a Tensor, or a list if it has several."""

    def unwrap(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [unwrap(item) for item in value]
        return value.variable if isinstance(value, Tensor) else value

    given = {name: unwrap(value) for name, value in arguments.items() if value is not None}
    result = add_op(op_type, **given)
    return [Tensor(each) for each in result] if isinstance(result, list | tuple) else Tensor(result)


def constant(weight: Weight) -> "Tensor":
    """A stored value. Cast and transpose it in NumPy first, or each function gets its own copy."""
    return Tensor(add_weight(weight))


def concat(tensors: Sequence["Tensor"], axis: int) -> "Tensor":
    return op("concat", values=tensors, axis=axis)


def where(condition: "Tensor", a: "Tensor", b: Operand) -> "Tensor":
    return op("select", cond=condition, a=a, b=a.like(b))


def index_vector(items: Sequence["Tensor | int"]) -> "Tensor | list[int]":
    """Ints, and int32 tensors of shape [1], as one vector: a shape, or the bounds of a slice."""
    if not any(isinstance(item, Tensor) for item in items):
        return [item for item in items if isinstance(item, int)]
    parts = [item if isinstance(item, Tensor) else np.array([item], np.int32) for item in items]
    return op("concat", values=parts, axis=0)


def _bounds(items: Sequence[int | slice], slices: Sequence[slice]) -> dict[str, Any]:
    return {
        "begin": index_vector([0 if s.start is None else s.start for s in slices]),
        "end": index_vector([0 if s.stop is None else s.stop for s in slices]),
        "stride": [s.step or 1 for s in slices],
        "end_mask": [s.stop is None for s in slices],
        "squeeze_mask": [isinstance(item, int) for item in items],
    }


class Tensor:
    """Numbers and arrays that meet a Tensor in an operator take its dtype."""

    __array_ufunc__ = None  # so that `array * tensor` comes here too

    def __init__(self, variable: Any) -> None:
        self.variable = variable

    @property
    def shape(self) -> tuple[Any, ...]:
        """Ints, and a symbol for each axis whose length varies."""
        return tuple(self.variable.shape)

    @property
    def dtype(self) -> DType:
        if isinstance(self.variable, np.ndarray):
            return _DTYPES[self.variable.dtype.type]
        return mil.types.builtin_to_string(self.variable.dtype)

    def length(self, axis: int) -> "Tensor":
        """An axis's length at run time, as int32 [1]."""
        axis %= len(self.shape)
        return op("shape", x=self)[axis : axis + 1]

    def like(self, value: Operand) -> "Tensor":
        if isinstance(value, Tensor):
            return value
        array: Array = np.asarray(value, NUMPY_DTYPES[self.dtype])
        return constant(array) if array.ndim else op("const", val=array[()])

    def astype(self, dtype: DType) -> "Tensor":
        return self if dtype == self.dtype else op("cast", x=self, dtype=dtype)

    def reshape(self, *shape: "Tensor | int") -> "Tensor":
        return op("reshape", x=self, shape=index_vector(shape))

    def transpose(self, *axes: int) -> "Tensor":
        return op("transpose", x=self, perm=axes)

    def split(self, parts: int, axis: int = -1) -> list["Tensor"]:
        return op("split", x=self, num_splits=parts, axis=axis) if parts > 1 else [self]

    def take(self, indices: "Tensor", axis: int = 0) -> "Tensor":
        return op("gather", x=self, indices=indices, axis=axis)

    def sum(self, axis: int, *, keepdims: bool = True) -> "Tensor":
        return op("reduce_sum", x=self, axes=[axis], keep_dims=keepdims)

    def mean(self, axis: int, *, keepdims: bool = True) -> "Tensor":
        return op("reduce_mean", x=self, axes=[axis], keep_dims=keepdims)

    def max(self, axis: int, *, keepdims: bool = True) -> "Tensor":
        return op("reduce_max", x=self, axes=[axis], keep_dims=keepdims)

    def __getitem__(self, index: Index | tuple[Index, ...]) -> "Tensor":
        items = self._for_each_axis(index)
        slices = [i if isinstance(i, slice) else slice(i, i + 1 or None) for i in items]
        return op("slice_by_index", x=self, **_bounds(items, slices))

    def updated(self, index: Index | tuple[Index, ...], update: "Tensor") -> "Tensor":
        """This tensor with one slice replaced. A slice's bounds may be int32 tensors [1].

        The arguments are those that coremltools gives `x[index] = update` in a traced torch model,
        because that form ships on iPhones, and others have lost their writes to a state.
        """
        items = self._for_each_axis(index)
        slices = [i if isinstance(i, slice) else slice(i, 0) for i in items]
        masks = [item is _UNINDEXED for item in items]
        bounds = _bounds(items, slices)
        return op("slice_update", x=self, update=update, begin_mask=masks, **bounds)

    def _for_each_axis(self, index: Index | tuple[Index, ...]) -> list[int | slice]:
        given = index if isinstance(index, tuple) else (index,)
        gap = given.index(...) if ... in given else len(given)
        items = [item for item in given if not isinstance(item, EllipsisType)]
        items[gap:gap] = [_UNINDEXED] * (len(self.shape) - len(items))
        return items

    def _binary(self, op_type: str, other: Operand) -> "Tensor":
        return op(op_type, x=self, y=self.like(other))

    def __add__(self, other: Operand) -> "Tensor":
        return self._binary("add", other)

    def __sub__(self, other: Operand) -> "Tensor":
        return self._binary("sub", other)

    def __mul__(self, other: Operand) -> "Tensor":
        return self._binary("mul", other)

    def __truediv__(self, other: Operand) -> "Tensor":
        return self._binary("real_div", other)

    def __matmul__(self, other: Operand) -> "Tensor":
        return self._binary("matmul", other)

    def __lt__(self, other: "Tensor | float") -> "Tensor":
        return self._binary("less", other)

    def __le__(self, other: "Tensor | float") -> "Tensor":
        return self._binary("less_equal", other)

    def __gt__(self, other: "Tensor | float") -> "Tensor":
        return self._binary("greater", other)

    def __ge__(self, other: "Tensor | float") -> "Tensor":
        return self._binary("greater_equal", other)

    def maximum(self, other: Operand) -> "Tensor":
        return self._binary("maximum", other)

    def minimum(self, other: Operand) -> "Tensor":
        return self._binary("minimum", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Operand) -> "Tensor":
        return self.like(other) - self

    def __neg__(self) -> "Tensor":
        return self * -1

    def __abs__(self) -> "Tensor":
        return op("abs", x=self)

    def __bool__(self) -> bool:
        raise TypeError("a Tensor has no value while its graph is written; use where()")
