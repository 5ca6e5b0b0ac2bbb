"""Swapping the last two axes without moving data, where a matrix product can absorb the swap."""

from mlprogram.engines.onnx.graph import Value, node

_PRODUCT = "com.microsoft.FusedMatMul"


def product(x: Value, y: Value, transpose_x: bool, transpose_y: bool) -> Value:
    if _is_swap(x):
        x, transpose_x = x.operands[0], not transpose_x
    if _is_swap(y):
        y, transpose_y = y.operands[0], not transpose_y
    return node(_PRODUCT, x, y, transA=transpose_x, transB=transpose_y)


def swapped(x: Value, rank: int) -> Value:
    """`x` with its last two axes swapped. Masked scores are computed the other way round."""
    if x.op == _PRODUCT:
        left, right = x.operands
        return product(right, left, not x.attributes["transB"], not x.attributes["transA"])
    if x.op == "Add" and x.operands[0].op == _PRODUCT and len(x.operands[1].shape or ()) == rank:
        return swapped(x.operands[0], rank) + swapped(x.operands[1], rank)
    return node("Transpose", x, perm=_swap(rank))


def _is_swap(x: Value) -> bool:
    order = x.attributes.get("perm", ())
    return x.op == "Transpose" and order == _swap(len(order))


def _swap(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)
