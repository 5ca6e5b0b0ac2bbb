"""Ops that join, split or rearrange tensors."""

from mlprogram.engines.onnx.encoding import ELEMENT_TYPES
from mlprogram.engines.onnx.graph import Value, node, parts
from mlprogram.engines.onnx.lowering.registry import lowering
from mlprogram.ops.registry import Ints


@lowering
def concat(values: tuple[Value, ...], axis: int, interleave: bool) -> Value:
    if any(value.rank == 0 for value in values):
        raise NotImplementedError
    if not interleave:
        return node("Concat", *values, axis=axis)
    axis, after = axis % values[0].rank, values[0].sizes[axis % values[0].rank + 1 :]
    if None in after:
        raise NotImplementedError
    return stack(values, axis + 1).reshape([*[0] * axis, -1, *filter(None, after)])


@lowering
def expand_dims(x: Value, axes: Ints) -> Value:
    return node("Unsqueeze", x, axes)


@lowering
def identity(x: Value) -> Value:
    return x


@lowering
def pad(x: Value, pad: Ints, mode: str, constant_val: float) -> Value:
    if mode != "constant" or min(pad) < 0:
        raise NotImplementedError
    unpadded = (0,) * (x.rank - len(pad) // 2)
    return node("Pad", x, unpadded + pad[::2] + unpadded + pad[1::2], constant_val)


@lowering
def reshape(x: Value, shape: Value | Ints) -> Value:
    """MIL counts a 0's axis from the right, and ONNX from the left. At equal ranks they agree."""
    if isinstance(shape, Value):
        wide = node("Cast", shape, to=ELEMENT_TYPES["int64"])
        return node("Reshape", x, wide, allowzero=shape.sizes != (x.rank,))
    if 0 in shape and len(shape) != x.rank:
        raise NotImplementedError
    return x.reshape(shape)


@lowering
def split(
    x: Value, axis: int, num_splits: int | None, split_sizes: Ints | None
) -> tuple[Value, ...]:
    if split_sizes is None:
        size, number = x.sizes[axis], num_splits or 1
        if size is None:
            raise NotImplementedError
        split_sizes = (size // number,) * number
    return parts(node("Split", x, split_sizes, axis=axis), len(split_sizes))


@lowering
def squeeze(x: Value, axes: Ints | None) -> Value:
    candidates = range(x.rank) if axes is None else axes
    if any(x.sizes[axis] is None for axis in candidates):
        raise NotImplementedError
    single = [axis for axis in candidates if x.sizes[axis] == 1]
    return node("Squeeze", x, single) if single else x


@lowering
def stack(values: tuple[Value, ...], axis: int) -> Value:
    return node("Concat", *(expand_dims(value, (axis,)) for value in values), axis=axis)


@lowering
def tile(x: Value, reps: Ints) -> Value:
    if len(reps) != x.rank:
        raise NotImplementedError
    return node("Tile", x, reps)


@lowering
def transpose(x: Value, perm: Ints) -> Value:
    return node("Transpose", x, perm=tuple(axis % x.rank for axis in perm)) if perm else x
