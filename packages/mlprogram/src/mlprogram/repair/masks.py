"""Masks of minus infinity, which is what the converter makes of `finfo.min`.

    scores + (1 - mask) * -inf    ->    scores + (1 - mask) * -1e4

0 times infinity is NaN, and so is a softmax over a row that is all masked. Left alone: an infinity
that can reach an output, or any op that would show its size.
"""

from functools import partial

import numpy as np

from mlprogram.analysis.dataflow import LOOKUPS, MOVES
from mlprogram.engines.numpy.rounding import FP16_MAX
from mlprogram.reader.program import Constant, Op
from mlprogram.repair.editing import Edit, derived
from mlprogram.types import Array

MASK = 1e4
"""Large enough to outweigh a score, and small enough that several masks can be added."""

_PASSING = MOVES | LOOKUPS | {
    "add", "band_part", "cast", "clip", "fill", "fill_like", "maximum", "minimum", "mul", "pad",
    "real_div", "select", "sub",
}  # fmt: skip
_CHOOSING = {"reduce_argmax", "reduce_max", "scaled_dot_product_attention", "softmax"}
_COMPARING = {"equal", "greater", "greater_equal", "less", "less_equal", "not_equal"}


def rewrite(edit: Edit) -> None:
    for op, mask in find_masks(edit):
        edit.replacing(op)
        edit.keep(op, {"val": [derived(mask, MASK, partial(_resized, size=MASK))]})
        edit.report("mask", op, found=f"{mask.read().min():g}", done=f"masks with {-MASK:g}")


def restore(edit: Edit) -> None:
    """Gives the masks fp32's least value, as in the source model. For an fp32 run alone."""
    for op, mask in find_masks(edit):
        huge = partial(_resized, size=float(np.finfo(np.float32).max))
        edit.replacing(op)
        edit.keep(op, {"val": [derived(mask, "restored", huge, "float32")]})


def find_masks(edit: Edit) -> list[tuple[Op, Constant]]:
    """The constants that only mask, and those that such a mask is compared with."""
    chosen, shown = _fates(edit)
    masks: list[tuple[Op, Constant]] = []
    tested = set()
    for op in edit.function.body.ops:
        names = {each.name for each in op.outputs}
        if op.type == "const" and names <= chosen - shown and (mask := _if_huge(op)):
            masks.append((op, mask))
            tested |= names
        elif op.type in _PASSING and tested.intersection(op.reads()):
            tested |= names
    for op in edit.top_ops:
        if op.type in _COMPARING and tested.intersection(op.reads()):
            sources = (edit.producers.get(name) for name in set(op.reads()) - tested - shown)
            masks += ((each, mask) for each in sources if each and (mask := _if_huge(each)))
    return list(dict.fromkeys(masks))


def _fates(edit: Edit) -> tuple[set[str], set[str]]:
    """The values that reach an fp16 op that chooses by them, and those whose size can show."""
    chosen: set[str] = set()
    shown = set(edit.function.body.outputs)
    for op in reversed(edit.ops):
        names = {each.name for each in op.outputs}
        if op.type in _PASSING:
            for fate in (chosen, shown):
                if names & fate:
                    fate.update(op.reads())
        elif op.type in _CHOOSING:
            scores = op.inputs.get("attn_mask" if "query" in op.inputs else "x", ())
            masked = {each for each in scores if isinstance(each, str)}
            chosen |= {name for name in masked if edit.type(name).dtype == "float16"}
            shown |= set(op.reads()) - masked
        elif op.type not in _COMPARING and op.type != "shape":
            shown.update(op.reads())
    return chosen, shown


def _if_huge(op: Op) -> Constant | None:
    (constant,) = op.inputs.get("val", (None,))
    is_float = isinstance(constant, Constant) and constant.type.dtype.startswith("float")
    if is_float and isinstance(constant, Constant) and (np.abs(constant.read()) >= FP16_MAX).any():
        return constant
    return None


def _resized(values: Array, size: float) -> Array:
    return np.where(np.abs(values) >= FP16_MAX, np.sign(values) * np.float32(size), values)
