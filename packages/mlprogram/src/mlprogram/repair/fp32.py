"""The last resort: an op that no rewrite mends computes in fp32, off the Neural Engine.

    op(x)    ->    cast(op(cast(x, fp32)), fp16)

Its readers follow it for as long as the value would not survive the cast back.
"""

from collections.abc import Iterable
from dataclasses import replace

from mlprogram.engines.numpy.constants import find_constants
from mlprogram.reader.program import Argument, Op, Variable
from mlprogram.repair.editing import Edit, derived
from mlprogram.repair.survey import HEADROOM, Survey

_FIXED = ("cast", "read_state", "write_state")


def rewrite(edit: Edit, survey: Survey, faulty: Iterable[Op]) -> None:
    chosen = set(faulty)
    for op in list(chosen):
        if op.type == "cast":  # an fp32 value is ruined here, so it has to go further as it is
            chosen.update(edit.readers[op.outputs[0].name])
        elif op.type == "softmax":  # its scores were ruined before it
            chosen.update(_behind(edit, op))
    constants = find_constants(edit.function)
    wide: dict[Argument, str] = {}

    def widened(argument: Argument) -> Argument:
        type, source = edit.type(argument), edit.producer(argument)
        if type.kind != "tensor" or type.dtype != "float16":
            return argument
        if source and source.type == "cast" and edit.type(source.inputs["x"][0]).dtype == "float32":
            return source.inputs["x"][0]
        if argument not in wide and edit.is_constant(argument):
            constant = constants[argument] if isinstance(argument, str) else argument
            constant = derived(constant, "fp32", lambda values: values, "float32")
            wide[argument] = edit.constant(constant, "", named_after=argument)
        elif argument not in wide:
            wide[argument] = edit.cast(argument, "float32")
        return wide[argument]

    for op in edit.top_ops:
        if op not in chosen or op.type in _FIXED or op.blocks:
            continue
        edit.replacing(op)
        inputs = {key: list(map(widened, arguments)) for key, arguments in op.inputs.items()}
        halves = [each for each in op.outputs if each.type.dtype == "float16"]
        for each in halves:
            wide[each.name] = edit.new_name(f"{each.name}_fp32")
            if survey.load(each.name) * HEADROOM > 1:
                chosen.update(edit.readers[each.name])
        results = [
            Variable(wide[each.name], replace(each.type, dtype="float32"))
            if each in halves
            else each
            for each in op.outputs
        ]
        edit.keep(op, inputs, results)
        for each in halves:
            edit.cast(wide[each.name], "float16", each)
        if halves or any(list(op.inputs[key]) != each for key, each in inputs.items()):
            edit.report("fp32", op, found=op.type, done="computes in fp32")


def _behind(edit: Edit, op: Op) -> Iterable[Op]:
    """The ops that make a softmax's scores, as far back as their product."""
    for name in op.reads():
        if (source := edit.producer(name)) and not source.is_constant:
            yield source
            if source.type in ("add", "cast", "mul", "real_div", "select", "sub"):
                yield from _behind(edit, source)
