"""Branches, loops, and the lists that loops fill. A list is never changed once it is made."""

from typing import Any

import numpy as np

from mlprogram.arrays import Array
from mlprogram.ops.registry import Arrays, Context, Ints, op


@op
def cond(context: Context, pred: bool) -> tuple[Any, ...]:
    if_true, if_false = context.blocks
    return tuple(if_true() if pred else if_false())


@op
def while_loop(context: Context, loop_vars: Arrays) -> tuple[Any, ...]:
    condition, body = context.blocks
    while condition(*loop_vars)[0]:
        loop_vars = tuple(body(*loop_vars))
    return loop_vars


@op
def make_list(
    elem_shape: Arrays, init_length: int = 1, dynamic_length: bool = True, dtype: str = "fp32"
) -> list[Array | None]:
    """Items start as zeros. If an axis is given by name, they are None until the first write."""
    is_known = all(size.dtype.kind == "i" for size in elem_shape)
    return [np.zeros([int(size) for size in elem_shape]) if is_known else None] * init_length


@op
def list_length(ls: Any) -> Array:
    return np.array(len(ls))


@op
def list_read(ls: Any, index: int) -> Array:
    if ls[index] is None:
        raise IndexError(f"item {index} was never written")
    return ls[index]


@op
def list_gather(ls: Any, indices: Ints) -> Array:
    return np.stack([list_read(ls, index) for index in indices])


@op
def list_write(ls: Any, index: int, value: Array) -> list[Array]:
    return list_scatter(ls, (index,), value[None])


@op
def list_scatter(ls: Any, indices: Ints, value: Array) -> list[Array]:
    """The list grows to hold the largest index."""
    blank = np.zeros(value.shape[1:], value.dtype)
    items = [blank] * len(ls) if ls and ls[0] is None else list(ls)
    items += [blank] * (max(indices, default=-1) + 1 - len(items))
    for index, item in zip(indices, value, strict=True):
        items[index] = item
    return items
