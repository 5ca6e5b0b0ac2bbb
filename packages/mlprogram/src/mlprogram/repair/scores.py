"""A softmax of scores that are so large that fp16 cannot tell them apart.

    softmax(q @ k.T * scale + mask)    ->    softmax(q @ (k - mean(k)).T * scale + mask)
    softmax(x + c)                     ->    softmax(x + (c - max(c)))

A softmax is blind to whatever all of a row has in common, and in trained attention that is what
makes scores large. Left alone: scores that anything else reads, and those that stay below 256.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from mlprogram.analysis.dataflow import variables
from mlprogram.engines.fp16.precision import COARSE_SCORE
from mlprogram.reader.program import Op
from mlprogram.repair.editing import Edit, derived
from mlprogram.repair.survey import HEADROOM, Survey
from mlprogram.types import Array


def rewrite(edit: Edit, survey: Survey) -> None:
    for softmax in edit.fp16_ops("softmax"):
        if softmax not in survey.scores:
            continue
        if (top := survey.scores[softmax].top) * HEADROOM < COARSE_SCORE:
            continue
        given, rank = edit.value(softmax, "axis"), len(edit.shape(softmax, "x"))
        axis = (-1 if given is None else given.item()) % rank - rank  # counted from the end
        for op in _terms(edit, softmax, "x"):
            is_keys = op.type == "matmul" and axis == -1 and _centre_keys(edit, op)
            if is_keys or (op.type == "add" and _centre_bias(edit, op, axis, top)):
                done = "subtracts the keys' mean" if is_keys else "subtracts the largest constant"
                edit.report("scores", softmax, found=f"scores of {top:g}", done=done)


def _terms(edit: Edit, reader: Op, parameter: str) -> Iterator[Op]:
    """The ops behind an operand to whose rows a constant can be added with no effect."""
    (name,) = reader.inputs[parameter]
    op = edit.producer(name)
    if op is None or len(edit.readers[str(name)]) > 1 or name in edit.function.body.outputs:
        return
    yield op
    sides: list[str] = []
    if op.type in ("add", "sub"):
        sides = ["x", "y"]
    elif op.type in ("cast", "identity"):
        sides = ["x"]
    elif op.type in ("mul", "real_div"):
        factors = {"x": "y", "y": "x"} if op.type == "mul" else {"x": "y"}
        sides = [side for side, other in factors.items() if _is_scalar(edit, op, other)]
    elif op.type == "select":  # the other side is a mask, which stays far below the scores
        others = {"a": "b", "b": "a"}
        sides = [side for side in others if edit.is_constant(op.inputs[others[side]][0])]
    for side in sides:
        yield from _terms(edit, op, side)


def _is_scalar(edit: Edit, op: Op, parameter: str) -> bool:
    return all(size == 1 for size in edit.shape(op, parameter))


def _centre_keys(edit: Edit, product: Op) -> bool:
    (keys,) = product.inputs["y"]
    source = edit.producer(keys)
    is_centred = source is not None and any(
        (term := edit.producer(name)) is not None and term.type == "reduce_mean"
        for name in variables(source)
    )
    if is_centred or len(edit.shape(product, "y")) < 2 or edit.is_constant(keys):
        return False
    edit.replacing(product)
    mean = edit.reduce("reduce_mean", str(keys), [-2 if edit.value(product, "transpose_y") else -1])
    edit.keep(product, {"y": [edit.add("sub", edit.type(keys), x=keys, y=mean)]})
    return True


def _centre_bias(edit: Edit, addition: Op, axis: int, top: float) -> bool:
    for side in "xy":
        (name,) = addition.inputs[side]
        if (bias := edit.stored(name)) is None:
            continue
        if float(np.abs(_row_tops(bias.read(), axis)).max()) * HEADROOM >= top:
            edit.replacing(addition)
            centred = derived(bias, ("centred", axis), partial(_centred, axis=axis))
            edit.keep(addition, {side: [edit.constant(centred, "", named_after=name)]})
            return True
    return False


def _centred(values: Array, axis: int) -> Array:
    return values.astype(np.float32) - _row_tops(values, axis)


def _row_tops(values: Array, axis: int) -> Array:
    return values.max(axis, keepdims=True) if values.ndim >= -axis else values
