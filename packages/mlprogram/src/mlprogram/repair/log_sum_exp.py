"""A log-sum-exp, whose sum the Neural Engine lets leave fp16.

    reduce_log_sum_exp(x)    ->    max(x) + log(sum(exp(x - max(x))))

Left alone: one whose results are small enough to grow four times and stay in range.
"""

import numpy as np

from mlprogram.engines.fp16.watcher import LOG_SUM_EXP_RANGE
from mlprogram.repair.editing import Edit
from mlprogram.repair.log_softmax import shifted_log_sum
from mlprogram.repair.survey import HEADROOM, Survey


def rewrite(edit: Edit, survey: Survey) -> None:
    for op in edit.fp16_ops("reduce_log_sum_exp"):
        if (peak := survey.peak(op.outputs[0].name)) * HEADROOM <= LOG_SUM_EXP_RANGE[1]:
            continue
        given = edit.value(op, "axes")
        axes = list(range(len(edit.shape(op, "x")))) if given is None else given.ravel().tolist()
        edit.replacing(op)
        _, top, log_sum = shifted_log_sum(edit, str(op.inputs["x"][0]), axes)
        if edit.value(op, "keep_dims"):
            edit.add("add", op.outputs[0], x=top, y=log_sum)
        else:
            kept = edit.add("add", edit.type(top), x=top, y=log_sum)
            edit.add("squeeze", op.outputs[0], x=kept, axes=np.array(axes))
        edit.report("log-sum-exp", op, found=f"{peak:g}", done="subtracts the maximum first")
