"""A softmax over a row that is all masked, as padding on the left gives.

    softmax(scores + mask)    ->    softmax(maximum(scores + mask, -5000))

In fp32, `finfo.min` swallows the scores, and every key weighs the same. The floor gives the same
result from any mask, even minus infinity from the app. Left alone: a softmax that met no such row.
"""

from mlprogram.analysis.dataflow import MASKED
from mlprogram.repair.editing import Edit
from mlprogram.repair.survey import Survey


def rewrite(edit: Edit, survey: Survey) -> None:
    for op in edit.fp16_ops("softmax"):
        (x,) = op.inputs["x"]
        source = edit.origin(x)
        is_masked = source is not None and source.type in ("add", "select", "sub")
        if is_masked and op in survey.scores and survey.scores[op].has_masked_row:
            edit.replacing(op)
            edit.keep(op, {"x": [edit.add("maximum", edit.type(x), x=x, y=MASKED)]})
            edit.report("masked-row", op, found="a row that is all masked", done="weighs it evenly")
