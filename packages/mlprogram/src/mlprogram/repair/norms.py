"""A norm that squares large values: above 255.9 a square is infinite in fp16.

    x / sqrt(mean(x * x) + e)    ->    u / sqrt(mean(u * u) + e / s / s), with u = x / s

s is each row's largest magnitude, and at least about sqrt(e). The result is the same for every x.
Left alone: a norm whose values could grow four times, and `layer_norm`, which is a single op.
"""

import math
from typing import Any

import numpy as np

from mlprogram.engines.numpy.rounding import FP16_MAX
from mlprogram.repair.editing import Edit
from mlprogram.repair.norm_patterns import Norm, Norms
from mlprogram.repair.survey import HEADROOM, Survey

_LEAST_NORMAL = 2.0**-14


def rewrite(edit: Edit, survey: Survey) -> None:
    norms = Norms(edit, survey)
    for last, (x, ops) in norms.candidates.items():
        inner = [op.outputs[0] for op in ops[:-1] if op.outputs[0].type.dtype == "float16"]
        largest = max((survey.peak(each.name) for each in inner), default=0)
        is_squared = largest > 2 * survey.peak(x)  # a norm that divides first has nothing larger
        if is_squared and largest * HEADROOM**2 > FP16_MAX and (norm := norms.ending_at(last)):
            edit.replacing(last)
            write_norm(edit, norm, x, norm.epsilon)
            edit.report(
                "norm", last, found=f"squares of {largest:g}", done="divides before it squares"
            )


def write_norm(edit: Edit, norm: Norm, x: str, epsilon: float) -> None:
    """Add ops that give the norm's result from `x`, and hold no value larger than it."""
    whole = norm.result.type
    if edit.type(x).dtype != whole.dtype:
        x = edit.cast(x, whole.dtype)
    if norm.is_centred:
        x = edit.add("sub", whole, x=x, y=edit.reduce("reduce_mean", x, norm.axes))
    # Epsilon itself may be too small for fp16. As floor**2 * share, all of its digits are kept.
    floor = max(2.0 ** math.ceil(math.log2(epsilon) / 2) if epsilon else 0, _LEAST_NORMAL)
    largest = edit.reduce("reduce_max", edit.add("abs", whole, x=x), norm.axes)
    row = edit.type(largest)
    size = edit.add("maximum", row, x=largest, y=floor)
    unit = edit.add("real_div", whole, x=x, y=size)
    squares = edit.reduce("reduce_mean", edit.add("mul", whole, x=unit, y=unit), norm.axes)
    if epsilon:
        ratio = edit.add("real_div", row, x=floor, y=size)
        share = edit.add("mul", row, x=ratio, y=epsilon / floor**2)
        squares = edit.add("add", row, x=squares, y=edit.add("mul", row, x=share, y=ratio))

    steps: list[tuple[str, Any]] = [("real_div", edit.add("sqrt", row, x=squares))]
    if (norm.gain.astype(whole.dtype) != 1).any():
        steps.append(("mul", norm.gain.astype(np.float32)))
    if norm.bias is not None:
        steps.append(("add", norm.bias))
    for op_type, operand in steps[:-1]:
        unit = edit.add(op_type, whole, x=unit, y=operand)
    edit.add(steps[-1][0], norm.result, x=unit, y=steps[-1][1])
