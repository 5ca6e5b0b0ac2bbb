"""Matrix products and attention."""

import math

from mlprogram.engines.onnx.graph import Value, node
from mlprogram.engines.onnx.lowering.registry import lowering
from mlprogram.engines.onnx.lowering.transposes import product

_MANY_ROWS = 128
_LARGE_WEIGHT = 2**18
_NEGLIGIBLE = 60.0


@lowering
def linear(x: Value, weight: Value, bias: Value | None) -> Value:
    """x: [..., in], weight: [out, in]."""
    leading, (width, depth) = x.sizes[:-1], weight.sizes
    if width is None or depth is None or x.sizes[-1] != depth:
        raise NotImplementedError
    rows = x.reshape([-1, depth])
    count = math.prod(size or 1 for size in leading)
    leave_large_product(count, weight)
    if count > _MANY_ROWS or (count == 1 and None not in leading):
        y = node("Gemm", rows, weight, bias, transB=1)
    else:  # the runtime repacks a product's right side at every call, so the weight goes left
        y = node("Transpose", node("MatMul", weight, node("Transpose", rows)))
        y = y if bias is None else y + bias
    if leading.count(None) < 2:
        return y.reshape([*(size or -1 for size in leading), width])
    return y.reshape(node("Concat", node("Shape", x, end=-1), [width], axis=0))


@lowering
def matmul(x: Value, y: Value, transpose_x: bool, transpose_y: bool) -> Value:
    if min(x.rank, y.rank) < 2:
        raise NotImplementedError
    return product(_without_underflow(x), y, transpose_x, transpose_y)


@lowering
def scaled_dot_product_attention(
    query: Value, key: Value, value: Value, attn_mask: Value | None
) -> Value:
    if (depth := query.sizes[-1]) is None:
        raise NotImplementedError
    scores = product(query / math.sqrt(depth), key, False, True)
    if attn_mask is not None:
        is_bool = attn_mask.dtype == bool
        scores = node("Where", attn_mask, scores, -math.inf) if is_bool else scores + attn_mask
    return product(_without_underflow(node("Softmax", scores, axis=-1)), value, False, False)


def leave_large_product(rows: int, weight: Value) -> None:
    """Past the cache's size, NumPy's BLAS is up to twice as fast as the runtime's own kernel."""
    if rows > _MANY_ROWS and math.prod(size or 1 for size in weight.sizes) >= _LARGE_WEIGHT:
        raise NotImplementedError


def _without_underflow(weights: Value) -> Value:
    """Attention weights, with those under e^-60 of their row's greatest raised to that.

    fp32 cannot see the difference in a weighted sum. But the CPU takes five times as long over an
    exponential that underflows, and most of a masked cache's do.
    """
    if weights.op == "Reshape":
        inner = _without_underflow(weights.operands[0])
        return weights if inner is weights.operands[0] else inner.reshape(weights.operands[1])
    if weights.op != "Softmax":
        return weights
    (scores,), axis = weights.operands, weights.attributes["axis"]
    # The greatest is taken off first: in a row that is all masked, 60 less may round back to it.
    below = scores - node("ReduceMax", scores, [axis])
    return node("Softmax", node("Max", below, -_NEGLIGIBLE), axis=axis)
