"""Matrix products and attention."""

import math

from mlprogram.engines.onnx.graph import Value, node
from mlprogram.engines.onnx.lowering.activation import softmax
from mlprogram.engines.onnx.lowering.registry import lowering

_MANY_ROWS = 128


@lowering
def linear(x: Value, weight: Value, bias: Value | None) -> Value:
    """x: [..., in], weight: [out, in].

    The runtime repacks a product's right side at every call. For a few rows that costs as much as
    the product, so the weight goes on the left, and the rows are transposed instead.
    """
    leading, (width, depth) = x.sizes[:-1], weight.sizes
    if width is None or depth is None or x.sizes[-1] != depth:
        raise NotImplementedError
    rows = x.reshape([-1, depth])
    count = math.prod(size or 1 for size in leading)
    if count > _MANY_ROWS or (count == 1 and None not in leading):
        y = node("Gemm", rows, weight, bias, transB=1)
    else:
        y = node("Transpose", node("MatMul", weight, node("Transpose", rows)))
        y = y if bias is None else y + bias
    if leading.count(None) < 2:
        return y.reshape([*(size or -1 for size in leading), width])
    return y.reshape(node("Concat", node("Shape", x, end=-1), [width], axis=0))


@lowering
def matmul(x: Value, y: Value, transpose_x: bool, transpose_y: bool) -> Value:
    if min(x.rank, y.rank) < 2:
        raise NotImplementedError
    (x, swap_x), (y, swap_y) = _untransposed(x), _untransposed(y)
    return _product(x, y, transpose_x != swap_x, transpose_y != swap_y)


@lowering
def scaled_dot_product_attention(
    query: Value, key: Value, value: Value, attn_mask: Value | None
) -> Value:
    if (depth := query.sizes[-1]) is None:
        raise NotImplementedError
    scores = _product(query / math.sqrt(depth), key, False, True)
    if attn_mask is not None:
        is_bool = attn_mask.dtype == bool
        scores = node("Where", attn_mask, scores, -math.inf) if is_bool else scores + attn_mask
    return node("MatMul", softmax(scores, -1), value)


def _product(x: Value, y: Value, transpose_x: bool, transpose_y: bool) -> Value:
    return node("com.microsoft.FusedMatMul", x, y, transA=transpose_x, transB=transpose_y)


def _untransposed(x: Value) -> tuple[Value, bool]:
    """If `x` is another value with its last two axes swapped, that value: a product can swap."""
    swapped = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
    if x.op == "Transpose" and x.attributes.get("perm") == swapped:
        return x.operands[0], True
    return x, False
