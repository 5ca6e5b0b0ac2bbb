"""Slices. One whose place is known only at the call is still a view, if its length is known."""

from collections.abc import Sequence
from typing import Any

from mlprogram.engines.native.tape.tensors import INT, Tensor
from mlprogram.engines.native.tape.translations.registry import translation
from mlprogram.engines.native.tape.views import Shift, View, dense
from mlprogram.ops.registry import Bools, Ints

Bound = Tensor | int


@translation
def slice_by_index(x: Tensor, lengths: Sequence[int | None] | None, **bounds: Any) -> Tensor:
    return x.viewed(region(x, lengths, **bounds))


@translation
def slice_by_size(x: Tensor, begin: Tensor | Ints, size: Ints) -> Tensor:
    view = x.view
    for axis, (start, length, whole) in enumerate(zip(_bounds(begin), size, x.shape, strict=True)):
        if isinstance(start, Tensor):
            view = _located(x, view, axis, start, None, length)
            continue
        if start < 0:
            start += whole
        rows = range(whole)[start : None if length < 0 else start + length]
        view = view.cut(axis, rows.start, len(rows))
    return x.viewed(view)


@translation
def slice_update(x: Tensor, update: Tensor, **bounds: Any) -> Tensor:
    y = x.viewed(x.write(dense(x.shape)))
    target = region(y, update.shape, **bounds)
    if (update.shape, update.dtype) != (target.shape, x.dtype):
        raise NotImplementedError
    update.write(target)
    return y


def region(
    x: Tensor,
    lengths: Sequence[int | None] | None,
    begin: Tensor | Ints,
    end: Tensor | Ints,
    stride: Ints | None,
    begin_mask: Bools | None,
    end_mask: Bools | None,
    squeeze_mask: Bools | None,
) -> View:
    """`lengths` is the slice's shape, as far as it is known without its bounds."""
    view, kept, unset = x.view, list[int](), (False,) * x.rank
    masks = (each or unset for each in (begin_mask, end_mask, squeeze_mask))
    axes = zip(_bounds(begin), _bounds(end), stride or (1,) * x.rank, *masks, x.shape, strict=True)
    for axis, (start, stop, step, from_first, to_last, is_index, size) in enumerate(axes):
        start, stop = 0 if from_first else start, size if to_last else stop
        is_known = isinstance(start, int) and (is_index or isinstance(stop, int))
        if step < 1 or (step > 1 and not is_known):
            raise NotImplementedError
        if is_known:
            rows = [range(size)[start]] if is_index else range(size)[start:stop:step]
            view = view.cut(axis, rows[0] if rows else 0, len(rows), step)
        elif is_index:
            view = _located(x, view, axis, start, None, 1)
        else:
            view = _located(x, view, axis, start, stop, lengths and lengths[len(kept)])
        if not is_index:
            kept.append(axis)
    return view.transposed(kept)


def _bounds(vector: Tensor | Ints) -> Sequence[Bound]:
    """Mostly a few numbers, joined with a position."""
    if not isinstance(vector, Tensor):
        return vector
    if vector.dtype != INT or vector.rank != 1:
        raise NotImplementedError
    if vector.op == "const":
        return vector.detail.tolist()
    if vector.op == "concat":
        return [bound for part in vector.operands for bound in _bounds(part)]
    return [vector.viewed(vector.view.cut(0, index, 1)) for index in range(vector.size)]


def _located(
    x: Tensor, view: View, axis: int, start: Bound, stop: Bound | None, length: Any
) -> View:
    size, stride, earlier = view.shape[axis], view.strides[axis] * view.itemsize, view.shift
    if not isinstance(length, int) or not 0 < length <= size:
        raise NotImplementedError
    integer = Tensor(x.tape, (), INT)
    bounds = [None if each is None else integer.like(each).view for each in (start, stop)]

    def locate() -> Shift:
        shift = dense((2,))  # of eight bytes
        before = dense((2,), earlier.buffer) if earlier else None
        x.tape.emit("LOCATE", [shift, before, *bounds], size, stride, length)
        return Shift(shift.buffer, (size - length) * stride + (earlier.most if earlier else 0))

    shift = x.tape.once((earlier, *bounds, size, stride, length), locate)
    return view.cut(axis, 0, length)._replace(shift=shift)
