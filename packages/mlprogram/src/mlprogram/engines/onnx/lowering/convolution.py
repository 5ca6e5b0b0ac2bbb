"""Convolutions."""

import math

from mlprogram.engines.onnx import kernels
from mlprogram.engines.onnx.graph import Value, node
from mlprogram.engines.onnx.lowering.elementwise import as_fp32
from mlprogram.engines.onnx.lowering.linear import leave_large_product
from mlprogram.engines.onnx.lowering.registry import kernel, lowering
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
    is_plain = strides == ones and groups == 1
    if kernels.library() and is_plain and x.sizes[0] == 1 and taps[:-1] == ones[:-1]:
        x = node("Pad", x, (0, 0, *before, 0, 0, *after)) if any(before + after) else x
        return kernel("Convolve", x, weight, bias, settings=dilations[-1:])
    if is_plain and taps == ones:
        leave_large_product(math.prod(sizes), weight)
    weight = as_fp32(weight) if weight.dtype == "float16" else weight
    options = {"strides": strides, "dilations": dilations, "group": groups}
    return node("Conv", x, weight, bias, pads=before + after, **options)
