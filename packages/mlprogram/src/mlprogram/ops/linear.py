"""Matrix products and attention."""

import math

import numpy as np

from mlprogram.ops.activation import softmax
from mlprogram.ops.registry import Arrays, op
from mlprogram.types import Array


@op
def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """x: [..., in], weight: [out, in]."""
    y = x.reshape(-1, x.shape[-1]) @ weight.T
    if bias is not None:
        y += bias
    return y.reshape(*x.shape[:-1], len(weight))


@op
def matmul(x: Array, y: Array, transpose_x: bool = False, transpose_y: bool = False) -> Array:
    if transpose_x and x.ndim > 1:
        x = x.swapaxes(-1, -2)
    if transpose_y and y.ndim > 1:
        y = y.swapaxes(-1, -2)
    return x @ y


@op
def einsum(values: Arrays, equation: str) -> Array:
    return np.einsum(equation, *values, optimize=True)


@op
def scaled_dot_product_attention(
    query: Array, key: Array, value: Array, attn_mask: Array | None = None
) -> Array:
    """query: [..., target, depth], key and value: [..., source, depth]. True in a mask attends."""
    scores = query / math.sqrt(query.shape[-1]) @ key.swapaxes(-1, -2)
    if attn_mask is not None:
        is_bool = attn_mask.dtype == np.bool_
        scores = np.where(attn_mask, scores, -np.inf) if is_bool else scores + attn_mask
    return softmax(scores) @ value
