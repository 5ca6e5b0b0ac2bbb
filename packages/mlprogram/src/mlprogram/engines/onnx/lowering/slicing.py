"""Slices whose bounds are known at load."""

from typing import Any

from mlprogram.engines.onnx.graph import Value, node
from mlprogram.engines.onnx.lowering.registry import lowering
from mlprogram.ops.registry import Ints
from mlprogram.ops.slicing import slice_index

_TO_THE_END = 2**31 - 1


@lowering
def slice_by_index(x: Value, **bounds: Any) -> Value:
    index = slice_index(**bounds)
    slices = [slice(i, i + 1 or None) if isinstance(i, int) else i for i in index]
    squeezed = [axis for axis, item in enumerate(index) if isinstance(item, int)]
    y = _sliced(x, slices)
    return node("Squeeze", y, squeezed) if squeezed else y


@lowering
def slice_by_size(x: Value, begin: Ints, size: Ints) -> Value:
    if min(begin) < 0:
        raise NotImplementedError
    bounds = zip(begin, size, strict=True)
    return _sliced(x, [slice(start, None if n < 0 else start + n) for start, n in bounds])


def _sliced(x: Value, slices: list[slice]) -> Value:
    steps = [1 if each.step is None else each.step for each in slices]
    if len(slices) != x.rank or min(steps) < 1:  # going backwards, ONNX clamps differently
        raise NotImplementedError
    starts = [each.start or 0 for each in slices]
    stops = [_TO_THE_END if each.stop is None else each.stop for each in slices]
    return node("Slice", x, starts, stops, range(x.rank), steps)
