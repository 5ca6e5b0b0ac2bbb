"""Convolutions of one to three spatial axes, as matrix products."""

import math

import numpy as np

from mlprogram.dtypes import along
from mlprogram.ops.registry import Ints, op
from mlprogram.ops.windows import dilated, padded, padding, windows
from mlprogram.types import Array

# Windows are copied out a band at a time, so that a long signal needs little extra memory.
_BAND_ELEMENTS = 2**21


@op
def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    strides: Ints | None = None,
    pad_type: str = "valid",
    pad: Ints | None = None,
    dilations: Ints | None = None,
    groups: int = 1,
) -> Array:
    """x: [batch, in, *spatial], weight: [out, in / groups, *kernel]."""
    batch, kernel = len(x), weight.shape[2:]
    ones = (1,) * len(kernel)
    strides, dilations = strides or ones, dilations or ones
    x = padded(x, padding(pad_type, pad, x.shape[2:], dilated(kernel, dilations), strides))
    filters = weight.reshape(groups, len(weight) // groups, -1)
    depth = filters.shape[-1]

    if kernel == strides == ones:
        sizes = x.shape[2:]
        y = filters @ x.reshape(batch, groups, depth, math.prod(sizes))
    else:
        view = windows(x, kernel, strides, dilations)  # [batch, in, *kernel, *sizes]
        sizes = view.shape[x.ndim :]
        y = np.empty((batch, *filters.shape[:2], math.prod(sizes)), np.float32)
        row = math.prod(sizes[1:])
        rows = max(1, _BAND_ELEMENTS * sizes[0] // view.size)
        for start in range(0, sizes[0], rows):
            band = view[(slice(None),) * x.ndim + (slice(start, start + rows),)]
            columns = np.ascontiguousarray(band).reshape(batch, groups, depth, -1)
            np.matmul(filters, columns, out=y[..., start * row : (start + rows) * row])
    return _with_bias(y.reshape(batch, len(weight), *sizes), bias)


@op
def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    pad: Ints | None = None,
    output_shape: Ints | None = None,
    pad_type: str = "valid",
    strides: Ints | None = None,
    dilations: Ints | None = None,
    groups: int = 1,
) -> Array:
    """x: [batch, in, *spatial], weight: [in, out / groups, *kernel]. Padding crops the result."""
    batch, sizes, kernel = len(x), x.shape[2:], weight.shape[2:]
    ones = (1,) * len(kernel)
    strides, dilations = strides or ones, dilations or ones
    spans, reach = dilated(sizes, strides), dilated(kernel, dilations)
    full = [span + extent - 1 for span, extent in zip(spans, reach, strict=True)]

    # The op undoes a convolution of a tensor of the wanted size, and crops what that would pad.
    same = tuple(size * stride for size, stride in zip(sizes, strides, strict=True))
    wanted = output_shape[2:] if output_shape else same
    crops = padding(pad_type, pad, wanted, reach, strides)
    if not output_shape and not pad_type.startswith("same"):
        wanted = tuple(size - sum(crop) for size, crop in zip(full, crops, strict=True))
    kept = [slice(before, before + size) for (before, _), size in zip(crops, wanted, strict=True)]

    filters = weight.reshape(groups, len(weight) // groups, -1).swapaxes(1, 2)
    taps = filters @ x.reshape(batch, groups, filters.shape[-1], -1)
    taps = taps.reshape(batch, -1, *kernel, *sizes)
    extents = [max(size, part.stop) for size, part in zip(full, kept, strict=True)]
    y = np.zeros((*taps.shape[:2], *extents), np.float32)
    for tap in np.ndindex(kernel):
        axes = zip(tap, dilations, spans, strides, strict=True)
        places = (slice(k * step, k * step + span, stride) for k, step, span, stride in axes)
        y[:, :, *places] += taps[:, :, *tap]
    return _with_bias(y[:, :, *kept], bias)


def _with_bias(y: Array, bias: Array | None) -> Array:
    if bias is not None:
        y += along(1, bias, y)
    return y
