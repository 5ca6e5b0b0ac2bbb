"""The log of a softmax, whose small probabilities are 0 in fp16.

    log(softmax(x))    ->    z - log(sum(exp(z))), with z = x - max(x)

Left alone: a log with an epsilon that its author chose, which sets a floor under the result.
"""

from mlprogram.repair.editing import Edit

_LEAST_FP16 = 2.0**-24  # what the converter makes of its own, smaller default


def rewrite(edit: Edit) -> None:
    for op in edit.fp16_ops("log"):
        softmax = edit.origin(op.inputs["x"][0], {"cast", "identity"})
        epsilon = edit.value(op, "epsilon")
        if softmax is None or softmax.type != "softmax" or (epsilon or 0) > _LEAST_FP16:
            continue
        axis = edit.value(softmax, "axis")
        axes = [-1 if axis is None else axis.item()]
        edit.replacing(op)
        (x,) = softmax.inputs["x"]
        x = str(x) if edit.type(x).dtype == "float16" else edit.cast(x, "float16")
        shifted, _, log_sum = shifted_log_sum(edit, x, axes)
        edit.add("sub", op.outputs[0], x=shifted, y=log_sum)
        edit.report(
            "log-softmax", op, found="log(softmax(x))", done="takes no log of a probability"
        )


def shifted_log_sum(edit: Edit, x: str, axes: list[int]) -> tuple[str, str, str]:
    """z, max(x) and log(sum(exp(z))). The last two keep `axes`, with a length of 1."""
    top = edit.reduce("reduce_max", x, axes)
    shifted = edit.add("sub", edit.type(x), x=x, y=top)
    total = edit.reduce("reduce_sum", edit.add("exp", edit.type(x), x=shifted), axes)
    return shifted, top, edit.add("log", edit.type(total), x=total, epsilon=_LEAST_FP16)
