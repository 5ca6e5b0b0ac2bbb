"""Finds attention in a product with the softmax of another product, and makes it one kernel."""

import math

from mlprogram.engines.native.kernels import NUMBERS
from mlprogram.engines.native.tape.tensors import FLOAT, Tensor
from mlprogram.engines.native.tape.translations import reduction
from mlprogram.engines.native.tape.views import View, dense


def as_attention(x: Tensor, y: Tensor, transpose_x: bool, transpose_y: bool) -> Tensor | None:
    """None if this product is not attention in a form that the kernel takes."""
    if found := _scores(x, -2 if transpose_x else -1):
        return _attend(*found, y.swapped if transpose_y else y, is_channels_first=False)
    if found := _scores(y, -1 if transpose_y else -2):
        return _attend(*found, x if transpose_x else x.swapped, is_channels_first=True)
    return None


def _scores(shares: Tensor, key_axis: int) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """Queries [..., M, depth], keys [..., N, depth], and a mask whose rows repeat down M.

    Heads that share their keys go through both products as one, and are unfolded between.
    """
    softmax = _unfolded(shares)
    if softmax.op != "softmax" or softmax.detail != key_axis or softmax.rank < 2:
        return None
    (scores,), mask = softmax.operands, None
    if scores.op == "ADD":
        scores, mask = scores.operands
        if _unfolded(scores).op != "matmul":
            scores, mask = mask, scores
    product = _unfolded(scores)
    kept = 1 if key_axis == -1 else 2  # last axes that a reshape must leave alone
    if (
        product.op != "matmul"
        or (product.shape, scores.shape) != (shares.shape, softmax.shape)
        or softmax.shape[-kept:] != shares.shape[-kept:]
        or (mask and mask.size != math.prod(mask.shape[-2:]))
        or (mask and shares.shape[-2] % softmax.shape[-2])
    ):
        return None
    left, right = product.operands
    mask = mask and mask.reshape(*(1, 1, *mask.shape)[-2:])
    if key_axis == -1:
        return left, right.swapped, mask
    return right.swapped, left, mask and mask.swapped


def _unfolded(x: Tensor) -> Tensor:
    return x.operands[0] if x.op == "reshape" else x


def _attend(
    queries: Tensor, keys: Tensor, mask: Tensor | None, values: Tensor, *, is_channels_first: bool
) -> Tensor | None:
    """The kernel broadcasts nothing but the mask."""
    *leading, count, depth = queries.shape
    length, width = keys.shape[-2], values.shape[-1]
    if (
        (keys.shape, values.shape) != ((*leading, length, depth), (*leading, length, width))
        or max(depth, width) > NUMBERS["WIDEST_HEAD"]
        or (mask and mask.shape[1] != length)
    ):
        return None
    if queries.view.format != "WORD":
        queries = queries.viewed(queries.dense_view)
    heads, tape = [_heads(each) for each in (queries, keys, values)], queries.tape
    masking: list[View | None] = [None] * 4
    if mask:
        masking = [*_surveyed(mask), _peak(keys, heads[1]), _peak(values, heads[2])]
    shape = (*leading, width, count) if is_channels_first else (*leading, count, width)
    y = Tensor.at(tape, dense(shape))
    tape.emit("ATTEND", [_heads(y.swapped if is_channels_first else y), *heads, *masking])
    return y


def _heads(x: Tensor) -> View:
    """[heads, positions, channels], with a stride of 1 on one of the last two."""
    shape = (x.size // math.prod(x.shape[-2:]), *x.shape[-2:])
    view = x.view.reshaped(shape)
    if view and 1 in shape[1:]:  # such an axis may have any stride
        pairs = zip(shape[1:], view.strides[1:], strict=True)
        view = view.laid(shape, (view.strides[0], *(step if n > 1 else 1 for n, step in pairs)))
    return view if view and 1 in view.strides[1:] else dense(shape, x.write(dense(x.shape)).buffer)


def _surveyed(mask: Tensor) -> tuple[View, View]:
    """The mask, dense, and the span of keys that each of its rows leaves visible."""

    def survey() -> tuple[View, View]:
        rows, spans = mask.dense_view, dense((mask.shape[0], 3))
        mask.tape.emit("SURVEY", [spans, rows])
        return rows, spans

    return mask.tape.once(("survey", mask.view), survey) if mask.view.format == "WORD" else survey()


def _peak(x: Tensor, view: View) -> View:
    """A bound on the magnitudes in all of a view's buffer. A state keeps its own up to date."""
    tape, buffer = x.tape, view.buffer
    if buffer not in tape.peaks:
        whole = Tensor.at(tape, dense((buffer.size // 4,), buffer), FLOAT)
        tape.peaks[buffer] = reduction.peak(whole).view
    return tape.peaks[buffer]
