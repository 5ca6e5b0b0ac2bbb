"""Matrix products, convolutions, and lookups: all that can take a stored weight."""

import math
from operator import mul

import numpy as np

from mlprogram.engines.native.tape.instructions import Recording
from mlprogram.engines.native.tape.tensors import BOOL, FLOAT, INT, Tensor
from mlprogram.engines.native.tape.translations import shaping
from mlprogram.engines.native.tape.translations.attention import as_attention
from mlprogram.engines.native.tape.translations.elementwise import select
from mlprogram.engines.native.tape.translations.reduction import softmax
from mlprogram.engines.native.tape.translations.registry import axis_of, translation
from mlprogram.engines.native.tape.views import View, broadcast_shape, dense
from mlprogram.engines.native.weights import Weight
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
    """x: [batch, in, *spatial], weight: [out, in / groups, *taps]."""
    (outputs, channels, *taps), added = weight.shape, _bias(x, weight, bias)
    ones = (1,) * len(taps)
    strides, dilations = strides or ones, dilations or ones
    if min(*strides, *dilations, groups) < 1:
        raise NotImplementedError
    reach = dilated(tuple(taps), dilations)
    amounts = padding(pad_type, pad, x.shape[2:], reach, strides)
    x = shaping.pad(x, tuple(amount for pair in amounts for amount in pair))
    axes = zip(x.shape[2:], reach, strides, strict=True)
    batch, sizes = x.shape[0], [(size - span) // stride + 1 for size, span, stride in axes]
    if x.shape[1] != channels * groups or outputs % groups or min(sizes) < 1:
        raise ValueError("x does not fit the weight")
    matrix, y = _matrix(x.tape, weight, outputs), dense((batch, outputs, *sizes))
    if x.size == batch * channels:  # one position and one group, so this is a `linear`
        rows = _items(x.reshape(batch, channels), (1,))
        x.tape.emit("MULTIPLY", [dense((1, batch, outputs), y.buffer), rows, *matrix, added])
        return x.viewed(y)

    source = x.dense_view
    plane, *steps = dense(x.shape).strides[1:]
    corners = source.laid(tuple(sizes), tuple(map(mul, steps, strides))).merged()
    if len(corners.shape) > 2:
        raise NotImplementedError
    (height, width), items = (1, *corners.shape)[-2:], batch * groups
    corners = corners.laid((items, height, width), (channels * plane, *(0, *corners.strides)[-2:]))
    offsets = _offsets(x.tape, (channels, *taps), (plane, *map(mul, steps, dilations)))
    result = dense((items, outputs // groups, height, width), y.buffer)
    x.tape.emit("CONVOLVE", [result, corners, *matrix, added, offsets], groups)
    return x.viewed(y)


def _offsets(tape: Recording, window: Shape, strides: Shape) -> View:
    """How many elements after its first corner each element of a window lies, as int64."""

    def make() -> View:
        return tape.constant(np.array(strides) @ np.indices(window).reshape(len(window), -1))

    return tape.once(("offsets", window, strides), make)


@translation
def matmul(x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    """Emitted only when its result is read: `as_attention` may first claim it as scores."""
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
        if (
            right.view.is_dense and min(rows, columns) > 1
        ):  # a 1x1 convolution of `right`, by `left`
            result, source = dense((items, rows, 1, columns)), _items(right, batch)
            offsets = _offsets(x.tape, source.shape[1:2], source.strides[1:2])
            source = source.laid((items, 1, columns), (source.strides[0], 0, 1))
            x.tape.emit("CONVOLVE", [result, source, _items(left, batch), None, None, offsets], 1)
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
