"""Swapping the last two axes without moving data, where a matrix product can absorb the swap."""

from mlprogram.engines.onnx.graph import Value, node

_PRODUCT = "com.microsoft.FusedMatMul"


def product(x: Value, y: Value, transpose_x: bool, transpose_y: bool) -> Value:
    if _is_swap(x):
        x, transpose_x = x.operands[0], not transpose_x
    if _is_swap(y):
        y, transpose_y = y.operands[0], not transpose_y
    return node(_PRODUCT, x, y, transA=transpose_x, transB=transpose_y)


def factors(x: Value) -> tuple[Value, Value, bool, bool] | None:
    """The arguments of the `product` that `x` is, if it is one."""
    if x.op != _PRODUCT:
        return None
    left, right = x.operands
    return left, right, x.attributes["transA"], x.attributes["transB"]


def swapped(x: Value, rank: int) -> Value:
    """`x` with its last two axes swapped. Masked scores are computed the other way round."""
    if found := factors(x):
        left, right, transposes_left, transposes_right = found
        return product(right, left, not transposes_right, not transposes_left)
    if x.op == "Add" and x.operands[0].op == _PRODUCT and len(x.operands[1].shape or ()) == rank:
        return swapped(x.operands[0], rank) + swapped(x.operands[1], rank)
    y = node("Transpose", x, perm=_swap(rank))
    y.shape = x.shape and tuple(x.shape[axis] for axis in _swap(rank))
    return y


def _is_swap(x: Value) -> bool:
    order = x.attributes.get("perm", ())
    return x.op == "Transpose" and order == _swap(len(order))


def _swap(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)
