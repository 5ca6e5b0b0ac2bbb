"""Ops that join, split or rearrange tensors."""

from collections.abc import Sequence
from itertools import accumulate

from mlprogram.engines.native.tape.tensors import Tensor
from mlprogram.engines.native.tape.translations.registry import axis_of, translation
from mlprogram.engines.native.tape.views import View, dense
from mlprogram.ops.registry import Ints


@translation
def concat(values: Sequence[Tensor], axis: int, interleave: bool = False) -> Tensor:
    """Each part is computed straight into its place."""
    parts = [each if each.rank else each.reshape(1) for each in values]
    first, axis = parts[0], axis_of(axis, parts[0].rank)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    if any(each.shape != (*before, each.shape[axis], *after) for each in parts):
        raise ValueError("the parts do not fit together")
    if any(each.dtype != first.dtype for each in parts):
        raise NotImplementedError
    if interleave:
        return stack(parts, axis + 1).reshape(*before, -1, *after)
    sizes = [each.shape[axis] for each in parts]
    shape = (*before, sum(sizes), *after)

    def make() -> View:
        whole = dense(shape)
        for part, size, end in zip(parts, sizes, accumulate(sizes), strict=True):
            part.write(whole.cut(axis, end - size, size))
        return whole

    return Tensor(first.tape, shape, first.dtype, "concat", parts, make)


@translation
def expand_dims(x: Tensor, axes: Ints) -> Tensor:
    rank, sizes = x.rank + len(axes), list(x.shape)
    if len(new := {axis_of(axis, rank) for axis in axes}) < len(axes):
        raise ValueError("an axis is repeated")
    return x.reshape(*(1 if axis in new else sizes.pop(0) for axis in range(rank)))


@translation
def identity(x: Tensor) -> Tensor:
    return x


@translation
def pad(x: Tensor, pad: Ints, mode: str = "constant", constant_val: float = 0) -> Tensor:
    if mode != "constant" or min(pad) < 0 or len(pad) > 2 * x.rank:
        raise NotImplementedError
    if not any(pad):
        return x
    amounts = [(0, 0)] * (x.rank - len(pad) // 2) + list(zip(pad[::2], pad[1::2], strict=True))
    whole = dense(tuple(size + sum(pair) for size, pair in zip(x.shape, amounts, strict=True)))
    filler, inside = x.like(constant_val).view, whole
    for axis, (size, (before, after)) in enumerate(zip(x.shape, amounts, strict=True)):
        for border in (inside.cut(axis, 0, before), inside.cut(axis, before + size, after)):
            if border.shape[axis]:
                x.viewed(filler.broadcast(border.shape)).write(border)
        inside = inside.cut(axis, before, size)
    x.write(inside)
    return x.viewed(whole)


@translation
def reshape(x: Tensor, shape: Ints) -> Tensor:
    """A 0 keeps the input's length on that axis, counted from the right."""
    old = ((1,) * len(shape) + x.shape)[x.rank :]
    return x.reshape(*(size or kept for size, kept in zip(shape, old, strict=True)))


@translation
def split(x: Tensor, axis: int, num_splits: int | None, split_sizes: Ints | None) -> list[Tensor]:
    length = x.shape[axis]
    sizes = split_sizes or (length // (num_splits or 1),) * (num_splits or 1)
    if sum(sizes) != length or min(sizes) < 1:
        raise NotImplementedError
    ends = zip(sizes, accumulate(sizes), strict=True)
    return [x.viewed(x.view.cut(axis, end - size, size)) for size, end in ends]


@translation
def squeeze(x: Tensor, axes: Ints | None) -> Tensor:
    chosen = range(x.rank) if axes is None else [axis_of(axis, x.rank) for axis in axes]
    return x.reshape(*(n for axis, n in enumerate(x.shape) if n > 1 or axis not in chosen))


@translation
def stack(values: Sequence[Tensor], axis: int) -> Tensor:
    return concat([expand_dims(each, (axis,)) for each in values], axis)


@translation
def tile(x: Tensor, reps: Ints) -> Tensor:
    if len(reps) != x.rank or min(reps, default=0) < 1:
        raise NotImplementedError
    pairs = list(zip(reps, x.shape, strict=True))
    spread = x.reshape(*(n for size in x.shape for n in (1, size))).view
    repeated = x.viewed(spread.broadcast(tuple(n for pair in pairs for n in pair)))
    return repeated.reshape(*(count * size for count, size in pairs))


@translation
def transpose(x: Tensor, perm: Ints) -> Tensor:
    if sorted(axis_of(axis, x.rank) for axis in perm) != list(range(x.rank)):
        raise NotImplementedError
    return x.transpose(perm)
