"""Convolutions."""

import math

from mlprogram.engines.onnx.graph import Value, node
from mlprogram.engines.onnx.lowering.linear import leave_large_product
from mlprogram.engines.onnx.lowering.registry import lowering
from mlprogram.ops.registry import Ints
from mlprogram.ops.windows import dilated, padding


@lowering
def conv(
    x: Value,
    weight: Value,
    bias: Value | None,
    strides: Ints | None,
    pad_type: str,
    pad: Ints | None,
    dilations: Ints | None,
    groups: int,
) -> Value:
    """x: [batch, in, *spatial], weight: [out, in / groups, *taps]."""
    taps = tuple(size or 0 for size in weight.sizes[2:])
    ones = (1,) * len(taps)
    strides, dilations = strides or ones, dilations or ones
    # Only "same" padding with a stride depends on the input's size.
    if 0 in taps or (None in x.sizes[2:] and pad_type.startswith("same") and strides != ones):
        raise NotImplementedError
    sizes = tuple(size or 1 for size in x.sizes[2:])
    before, after = zip(
        *padding(pad_type, pad, sizes, dilated(taps, dilations), strides), strict=True
    )
    if strides == taps == ones and groups == 1:
        leave_large_product(math.prod(sizes), weight)
    options = {"strides": strides, "dilations": dilations, "group": groups}
    return node("Conv", x, weight, bias, pads=before + after, **options)
