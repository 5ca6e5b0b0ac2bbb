"""A softplus, which the Neural Engine drops to 0 above 10.4.

    softplus(x)    ->    relu(x) + softplus(-|x|)

Left alone: one whose results are small enough to grow four times and stay in range.
"""

from mlprogram.engines.fp16.watcher import SOFTPLUS_LIMIT
from mlprogram.repair.editing import Edit
from mlprogram.repair.survey import HEADROOM, Survey


def rewrite(edit: Edit, survey: Survey) -> None:
    for op in edit.fp16_ops("softplus"):
        (x,), (result,) = op.inputs["x"], op.outputs
        if (peak := survey.peak(result.name)) * HEADROOM <= SOFTPLUS_LIMIT:
            continue
        edit.replacing(op)
        negative = edit.add("mul", result.type, x=edit.add("abs", result.type, x=x), y=-1.0)
        # The cap changes nothing. It shows the lint that the operand cannot be large.
        negative = edit.add("minimum", result.type, x=negative, y=0.0)
        tail = edit.add("softplus", result.type, x=negative)
        edit.add("add", result, x=edit.add("relu", result.type, x=x), y=tail)
        edit.report("softplus", op, found=f"{peak:g}", done="takes it only of negative values")
