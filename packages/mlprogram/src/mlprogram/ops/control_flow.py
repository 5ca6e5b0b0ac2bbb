"""Branches, loops, and the lists that loops fill. A list is never changed once it is made."""

from typing import Any

import numpy as np

from mlprogram.ops.registry import Arrays, Context, Ints, op
from mlprogram.reader.program import Block, Op
from mlprogram.types import Array


@op
def cond(context: Context, pred: bool) -> tuple[Any, ...]:
    if_true, if_false = context.blocks
    return tuple(if_true() if pred else if_false())


@op
def while_loop(context: Context, loop_vars: Arrays) -> tuple[Any, ...]:
    condition, body = context.blocks
    deciding = deciding_variables(context.op)
    while condition(*loop_vars)[0]:
        before, loop_vars = loop_vars, tuple(body(*loop_vars))
        if deciding is not None and all(_is_same(before[i], loop_vars[i]) for i in deciding):
            raise ValueError("it would never end, as a step changes nothing that its test reads")
    return loop_vars


def deciding_variables(loop: Op) -> set[int] | None:
    """The loop variables that can ever reach its test. None if chance or a state might too."""
    condition, body = loop.blocks
    types = {each.type for block in loop.blocks for each in block.walk()}
    if any(name.startswith("random_") or name.endswith("_state") for name in types):
        return None
    deciding = _inputs_behind(condition, set(condition.outputs))
    while more := _inputs_behind(body, {body.outputs[i] for i in deciding}) - deciding:
        deciding |= more
    return deciding


def _inputs_behind(block: Block, names: set[str]) -> set[int]:
    for each in reversed(block.ops):
        if any(output.name in names for output in each.outputs):
            names.update(each.reads())
    return {index for index, variable in enumerate(block.inputs) if variable.name in names}


def _is_same(before: Any, after: Any) -> bool:
    """Bit for bit, so that a NaN equals itself. Lists are not looked into."""
    if isinstance(before, list):
        return before is after
    return before.shape == after.shape and before.tobytes() == after.tobytes()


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
