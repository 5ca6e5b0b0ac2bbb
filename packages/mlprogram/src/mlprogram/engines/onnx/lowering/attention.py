"""Finds attention in a product with the softmax of another product, and makes it one kernel."""

from mlprogram.engines.onnx.graph import Value
from mlprogram.engines.onnx.lowering.registry import kernel
from mlprogram.engines.onnx.lowering.transposes import factors

_WIDEST = 512  # the most channels in a head that the kernel has room for


def as_attention(result: Value) -> Value | None:
    """None if the product `result` is not attention in a form that the kernel takes."""
    match factors(result):
        case shares, values, False, False:
            is_channels_first = False
        case values, shares, False, True:
            is_channels_first = True
        case _:
            return None

    softmax = shares.operands[0] if shares.op == "Reshape" else shares
    if softmax.op != "Softmax" or softmax.attributes["axis"] != -1:
        return None
    (scores,), mask = softmax.operands, None
    if scores.op == "Add":
        scores, mask = scores.operands
    repeats = 1
    if shares is not softmax:
        if not (repeats := _folded_heads(scores, softmax, shares)):
            return None
        (scores, _) = scores.operands

    match factors(scores):
        case queries, keys, transposes_queries, transposes_keys if (
            transposes_queries == is_channels_first != transposes_keys
            and _fit((queries, keys, values), mask, is_channels_first, repeats)
        ):
            settings = (is_channels_first, repeats)
            return kernel("Attend", queries, keys, values, mask, settings=settings)
    return None


def _folded_heads(scores: Value, softmax: Value, shares: Value) -> int:
    """Heads that share their keys go through both products as one, and are unfolded between.

    Returns how many there are, or 0 if the two reshapes do something else.
    """
    if scores.op != "Reshape" or scores.operands[0].shape != shares.shape:
        return 0
    match scores.shape == softmax.shape and (shares.shape, softmax.shape):
        case (*_, int(all_rows), int(keys)), (*_, int(rows), int(same_keys)) if keys == same_keys:
            return 0 if all_rows % rows else all_rows // rows
    return 0


def _fit(
    operands: tuple[Value, ...], mask: Value | None, is_channels_first: bool, repeats: int
) -> bool:
    """The kernel broadcasts nothing but one mask, over all heads and perhaps over all queries."""
    shapes = [each.shape or () for each in operands]
    if min(map(len, shapes)) < 2 or len({shape[:-2] for shape in shapes}) > 1:
        return False
    position, channel = (-1, -2) if is_channels_first else (-2, -1)
    if not all(0 < (shape[channel] or 0) <= _WIDEST for shape in shapes):
        return False
    if mask is None:
        return True
    if not mask.shape or (repeats == 1 and len(mask.shape) > len(shapes[0])):
        return False
    *leading, rows, columns = (1, 1, *mask.shape)
    queries, keys = shapes[0][position], shapes[1][position]
    return set(leading) == {1} and columns == keys and rows in (1, queries and queries // repeats)
