"""Matrix products, convolutions along one axis, and lookups: all that can take a stored weight."""

import math

from mlprogram.engines.onnx.tape.instructions import Recording
from mlprogram.engines.onnx.tape.tensors import BOOL, FLOAT, INT, Tensor
from mlprogram.engines.onnx.tape.translations import shaping
from mlprogram.engines.onnx.tape.translations.attention import as_attention
from mlprogram.engines.onnx.tape.translations.elementwise import select
from mlprogram.engines.onnx.tape.translations.reduction import softmax
from mlprogram.engines.onnx.tape.translations.registry import axis_of, translation
from mlprogram.engines.onnx.tape.views import View, broadcast_shape, dense
from mlprogram.engines.onnx.weights import Weight
from mlprogram.ops.registry import Ints
from mlprogram.ops.windows import dilated, padding
from mlprogram.types import Shape


def _matrix(tape: Recording, weight: Tensor | Weight, rows: int) -> list[View | None]:
    """[1, rows, depth], and its tables."""
    shape = (1, rows, math.prod(weight.shape) // rows)
    if isinstance(weight, Tensor):
        return [_items(weight.reshape(*shape), (1,), is_weight=True), None]
    data = dense(shape, tape.constant(weight.data).buffer, weight.format)
    tables = None if weight.tables is None else tape.constant(weight.tables)
    return [data.laid(shape, (0, *data.strides[1:])), tables]


def _items(x: Tensor, batch: Shape, *, is_weight: bool = False) -> View:
    """[items, rows, columns], each item dense. One item may stand for all. A weight may be fp16."""
    shape = (math.prod(batch), *x.shape[-2:])
    if math.prod(x.shape[:-2]) not in (1, shape[0]):
        x = x.viewed(x.view.broadcast((*batch, *shape[1:])))
    stride = 0 if x.size == math.prod(shape[1:]) else math.prod(shape[1:])
    view = x.view if is_weight and x.view.is_dense else x.dense_view
    return view.laid(shape, (stride, shape[2], 1))


def _bias(x: Tensor, weight: Tensor | Weight, bias: Tensor | None) -> View | None:
    if any(isinstance(each, Tensor) and each.dtype != FLOAT for each in (x, weight, bias)):
        raise NotImplementedError
    if bias and bias.shape != weight.shape[:1]:
        raise NotImplementedError
    return bias.dense_view if bias else None


@translation
def linear(x: Tensor, weight: Tensor | Weight, bias: Tensor | None) -> Tensor:
    """x: [..., in], weight: [out, in]."""
    (outputs, depth), added = weight.shape, _bias(x, weight, bias)
    if x.shape[-1] != depth:
        raise ValueError("x does not fit the weight")
    rows, y = _items(x.reshape(-1, depth), (1,)), dense((1, x.size // depth, outputs))
    x.tape.emit("MULTIPLY", [y, rows, *_matrix(x.tape, weight, outputs), added])
    return x.viewed(dense((*x.shape[:-1], outputs), y.buffer))


@translation
def conv(
    x: Tensor,
    weight: Tensor | Weight,
    bias: Tensor | None,
    strides: Ints | None,
    pad_type: str,
    pad: Ints | None,
    dilations: Ints | None,
    groups: int,
) -> Tensor:
    """x: [batch, in, *spatial], weight: [out, in, 1..., taps]."""
    (outputs, channels, *taps), added = weight.shape, _bias(x, weight, bias)
    ones = (1,) * len(taps)
    strides, dilations = strides or ones, dilations or ones
    if strides != ones or groups != 1 or math.prod(taps[:-1]) != 1 or min(dilations) < 1:
        raise NotImplementedError
    amounts = padding(pad_type, pad, x.shape[2:], dilated(tuple(taps), dilations), strides)
    x = shaping.pad(x, tuple(amount for pair in amounts for amount in pair))
    items, width = x.shape[0], x.shape[-1] - dilations[-1] * (taps[-1] - 1)
    if (x.rank, x.shape[1]) != (len(weight.shape), channels) or width < 1:
        raise ValueError("x does not fit the weight")
    shape, matrix = (items, outputs, *x.shape[2:-1], width), _matrix(x.tape, weight, outputs)
    if x.size == items * channels:  # one position: there is nothing to tell it from a `linear`
        y = dense((1, items, outputs))
        x.tape.emit("MULTIPLY", [y, _items(x.reshape(items, channels), (1,)), *matrix, added])
    else:
        rows = math.prod(x.shape[2:-1]) if taps[-1] > 1 else 1  # one tap never leaves its row
        source = x.dense_view.reshaped((items, channels, rows, x.size // (items * channels * rows)))
        y = dense((items, outputs, rows, math.prod(shape[2:]) // rows))
        x.tape.emit("CONVOLVE", [y, source, *matrix, added], taps[-1], dilations[-1])
    return x.viewed(dense(shape, y.buffer))


@translation
def matmul(x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    """It waits, since it may turn out to be attention's scores."""
    if min(x.rank, y.rank) < 2 or (x.dtype, y.dtype) != (FLOAT, FLOAT):
        raise NotImplementedError
    if attention := as_attention(x, y, transpose_x, transpose_y):
        return attention
    left, right = x.swapped if transpose_x else x, y.swapped if transpose_y else y
    if left.shape[-1] != right.shape[-2]:
        raise ValueError("the factors do not fit")
    batch = broadcast_shape(left.shape[:-2], right.shape[:-2])
    items, rows, columns = math.prod(batch), left.shape[-2], right.shape[-1]

    def make() -> View:
        if right.view.is_dense and min(rows, columns) > 1:  # as channels, under a weight `left`
            result, source = dense((items, rows, 1, columns)), _items(right, batch)
            source = source.laid((*source.shape[:2], 1, columns), (*source.strides[:2], 0, 1))
            x.tape.emit("CONVOLVE", [result, source, _items(left, batch), None, None], 1, 1)
        else:
            result, weight = (
                dense((items, rows, columns)),
                _items(right.swapped, batch, is_weight=True),
            )
            x.tape.emit("MULTIPLY", [result, _items(left, batch), weight, None, None])
        return dense((*batch, rows, columns), result.buffer)

    return Tensor(x.tape, (*batch, rows, columns), FLOAT, "matmul", [left, right], make)


@translation
def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None
) -> Tensor:
    scores = matmul((query / math.sqrt(query.shape[-1])).compute(), key, transpose_y=True)
    if attn_mask and attn_mask.dtype == BOOL:
        scores = select(attn_mask, scores, scores.like(-math.inf))
    elif attn_mask:
        scores = scores + attn_mask
    return matmul(softmax(scores, -1), value)


@translation
def gather(
    x: Tensor | Weight, indices: Tensor, axis: int, batch_dims: int, validate_indices: bool
) -> Tensor:
    axis = axis_of(axis, len(x.shape))
    if batch_dims or validate_indices or indices.dtype != INT or (axis and isinstance(x, Weight)):
        raise NotImplementedError
    y = dense((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    table = _matrix(indices.tape, x, math.prod(x.shape[: axis + 1]))
    indices.tape.emit("GATHER", [y, *table, indices.dense_view], x.shape[axis])
    return Tensor.at(indices.tape, y, x.dtype if isinstance(x, Tensor) else FLOAT)
