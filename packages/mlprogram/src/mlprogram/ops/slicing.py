"""Slices."""

from mlprogram.ops.registry import Bools, Ints, op
from mlprogram.types import Array


def slice_index(
    begin: Ints,
    end: Ints,
    stride: Ints | None = None,
    begin_mask: Bools | None = None,
    end_mask: Bools | None = None,
    squeeze_mask: Bools | None = None,
) -> tuple[int | slice, ...]:
    """The NumPy index for a MIL slice. A masked bound is left open."""
    index: list[int | slice] = []
    for axis in range(len(begin)):
        start = None if begin_mask and begin_mask[axis] else begin[axis]
        stop = None if end_mask and end_mask[axis] else end[axis]
        if squeeze_mask and squeeze_mask[axis]:
            index.append(start or 0)
        else:
            index.append(slice(start, stop, stride[axis] if stride else None))
    return tuple(index)


def check_fit(update: Array, region: Array) -> None:
    """NumPy would broadcast an update, or clip a slice that runs past the end. Core ML does not."""
    if update.shape != region.shape:
        raise ValueError(f"{list(update.shape)} does not fit the slice {list(region.shape)}")


@op
def slice_by_index(
    x: Array,
    begin: Ints,
    end: Ints,
    stride: Ints | None = None,
    begin_mask: Bools | None = None,
    end_mask: Bools | None = None,
    squeeze_mask: Bools | None = None,
) -> Array:
    return x[slice_index(begin, end, stride, begin_mask, end_mask, squeeze_mask)]


@op
def slice_by_size(x: Array, begin: Ints, size: Ints) -> Array:
    starts = [start + n if start < 0 else start for start, n in zip(begin, x.shape, strict=True)]
    bounds = zip(starts, size, strict=True)
    return x[tuple(slice(start, None if count < 0 else start + count) for start, count in bounds)]


@op
def slice_update(
    x: Array,
    update: Array,
    begin: Ints,
    end: Ints,
    stride: Ints | None = None,
    begin_mask: Bools | None = None,
    end_mask: Bools | None = None,
    squeeze_mask: Bools | None = None,
) -> Array:
    index = slice_index(begin, end, stride, begin_mask, end_mask, squeeze_mask)
    check_fit(update, x[index])
    y = x.copy()
    y[index] = update
    return y


@op
def crop(x: Array, crop_height: Ints, crop_width: Ints) -> Array:
    (top, bottom), (left, right) = crop_height, crop_width
    return x[..., top : x.shape[-2] - bottom, left : x.shape[-1] - right]
