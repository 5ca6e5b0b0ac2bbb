"""An op that has no kernel. The tape pauses, and NumPy works on its scratch memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mlprogram.dtypes import compute_dtype
from mlprogram.engines.native.tape.instructions import Instruction, Recording
from mlprogram.engines.native.tape.tensors import BOOL, INT, Tensor
from mlprogram.engines.native.tape.views import SCRATCH, dense
from mlprogram.engines.numpy.plan import Step
from mlprogram.types import Array

_SHAPED_BY_VALUES = ("non_maximum_suppression", "non_zero", "range_1d")


def leave_to_numpy(
    tape: Recording, step: Step, arguments: Mapping[str, Any], unknown: Mapping[str, Sequence[Any]]
) -> list[Tensor]:
    """`unknown` has the values of the parameters that take a tensor from the tape."""
    handler = step.handler
    assert handler
    given = {name: list(map(_in_scratch, values)) for name, values in unknown.items()}

    def run(scratch: Array | None) -> list[Array]:
        read = {
            name: step.convert(name, [_read(each, scratch) for each in values])
            for name, values in given.items()
        }
        return handler.run({**arguments, **read}, step.context)

    types = [output.type for output in step.op.outputs]
    if any(type.kind != "tensor" for type in types):
        raise NotImplementedError("a result that is no tensor")
    shapes: list[Any] = [type.shape for type in types]
    if any(shape is None or None in shape for shape in shapes):
        are_arrays = all(handler.converters[n] is tuple for n in given if n in step.variable)
        if step.op.type in _SHAPED_BY_VALUES or not are_arrays:
            raise NotImplementedError("a shape that depends on values")
        shapes = [result.shape for result in run(None)]
    results = [
        Tensor.at(tape, dense(shape), compute_dtype(type.dtype))
        for shape, type in zip(shapes, types, strict=True)
    ]

    def fill(scratch: Array) -> None:
        for result, values in zip(results, run(scratch), strict=True):
            if values.shape != result.shape:
                raise ValueError(f"{step.op.name!r} gave the shape {list(values.shape)}")
            _array(result, scratch)[...] = values

    tensors = [each for values in given.values() for each in values if isinstance(each, Tensor)]
    tape.instructions.append(Instruction(fill, [each.view for each in results + tensors]))
    return results


def _in_scratch(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    view = value.dense_view
    is_fit = view.buffer.base == SCRATCH and not view.shift
    return value.viewed(view if is_fit else value.write(dense(value.shape)))


def _read(value: Any, scratch: Array | None) -> Any:
    """Without memory it gives zeros, which are enough to learn a result's shape."""
    if not isinstance(value, Tensor):
        return value
    if scratch is None:
        return np.zeros(value.shape, value.dtype)
    return _array(value, scratch).astype(value.dtype, copy=False)


def _array(tensor: Tensor, scratch: Array) -> Array:
    start = tensor.view.buffer.offset + tensor.view.offset
    dtype = INT if tensor.dtype == BOOL else tensor.dtype
    return scratch[start : start + 4 * tensor.size].view(dtype).reshape(tensor.shape)
