"""Values that are themselves too large: a product before its scale, or a whole residual stream.

    (q @ k) * scale          ->    ((q / 32) @ k) * (32 * scale)
    norm(h + linear(x, w))   ->    norm(h / 64 + linear(x, w / 64)), with epsilon / 64**2

Values that are added, joined or merely moved must share a scale, and form a *group*. A group that
is too large is held divided by a power of two, which rounds nothing. The factor is folded into the
weights that write and read it, and a norm needs none. Any other reader gets the true value back.
Left alone: a group whose largest value would have to be given back in that way.
"""

import math
from collections import defaultdict
from collections.abc import Iterator

from mlprogram.analysis.dataflow import MOVES, variables
from mlprogram.engines.numpy.rounding import FP16_MAX
from mlprogram.reader.program import Argument, Op, Variable
from mlprogram.repair.editing import Edit
from mlprogram.repair.folding import Folder, scaled
from mlprogram.repair.norm_patterns import Norm, Norms
from mlprogram.repair.norms import write_norm
from mlprogram.repair.survey import HEADROOM, Survey

# Ops whose result is proportional to these operands taken together.
_SAME_SCALE = {
    **dict.fromkeys(("add", "maximum", "minimum", "sub"), ("x", "y")),
    **dict.fromkeys(MOVES, ("x", "values", "update")),
    **dict.fromkeys(("abs", "avg_pool", "cast", "leaky_relu", "max_pool", "relu"), ("x",)),
    **dict.fromkeys(("reduce_max", "reduce_mean", "reduce_min", "reduce_sum"), ("x",)),
    "clip": ("x", "alpha", "beta"),
    "pad": ("x", "constant_val"),
    "select": ("a", "b"),
}
# Ops whose result is proportional to each of these operands by itself, before any bias.
_PRODUCTS = {
    **dict.fromkeys(("conv", "conv_transpose", "linear"), ("weight", "x")),
    **dict.fromkeys(("matmul", "mul"), ("x", "y")),
    "einsum": ("values",),
    "real_div": ("x",),
}
_MOST_EXPONENT = 14  # so that the factor and its inverse are both normal in fp16

Slot = tuple[str, int]
"""A parameter, and a place among its operands."""


def rewrite(edit: Edit, survey: Survey) -> None:
    plan = _Plan(edit, survey)
    if plan.exponents:
        _Writer(edit, survey, plan).write()


def _is_half(edit: Edit, argument: Argument) -> bool:
    type = edit.type(argument)
    return type.kind == "tensor" and type.dtype == "float16"


def _slots(edit: Edit, op: Op) -> list[Slot]:
    """The operands that can be given to an op at another scale."""
    parameters = _SAME_SCALE.get(op.type) or _PRODUCTS.get(op.type, ())
    slots = [(key, i) for key in parameters for i in range(len(op.inputs.get(key, ())))]
    values = [*(op.inputs[key][i] for key, i in slots), *(each.name for each in op.outputs)]
    has_plain_bias = all(edit.stored(each) for each in op.inputs.get("bias", ()))
    return slots if has_plain_bias and all(_is_half(edit, each) for each in values) else []


class _Plan:
    """`exponents` has the values to be held smaller, and `norms` those that read them."""

    def __init__(self, edit: Edit, survey: Survey) -> None:
        self._edit, self._survey = edit, survey
        self._patterns = Norms(edit, survey)
        self._norms_of: dict[str, list[Op]] = defaultdict(list)
        self._inside_norms: set[Op] = set()
        for last, (x, ops) in self._patterns.candidates.items():
            is_large = any(survey.load(name) * HEADROOM > 1 for name in self._names(x, ops))
            if is_large and _is_half(edit, x) and (norm := self._patterns.ending_at(last)):
                self._inside_norms.update(norm.ops)
            self._norms_of[x].append(last)
        self.exponents: dict[str, int] = {}
        self.norms: dict[Op, Norm] = {}
        for group in self._groups():
            self._shrink(group)

    def _names(self, x: str, ops: tuple[Op, ...]) -> list[str]:
        return [x, *(op.outputs[0].name for op in ops)]

    def _groups(self) -> Iterator[list[str]]:
        edit = self._edit
        links: dict[str, set[str]] = defaultdict(set)
        for op in edit.top_ops:
            if op.type in _SAME_SCALE and (slots := _slots(edit, op)):
                first, *others = [each.name for each in op.outputs] + [
                    name
                    for key, index in slots
                    if isinstance(name := op.inputs[key][index], str) and not edit.is_constant(name)
                ]
                for name in others:
                    links[first].add(name)
                    links[name].add(first)
        seen: set[str] = set()
        for op in edit.top_ops:
            for start in (each.name for each in op.outputs if op not in self._inside_norms):
                is_thin = self._survey.load(start) * HEADROOM > 1
                if is_thin and start not in seen and _is_half(edit, start):
                    group = [start]
                    seen.add(start)
                    for name in group:
                        group += (more := sorted(links[name] - seen))
                        seen.update(more)
                    yield group

    def _shrink(self, group: list[str]) -> None:
        edit, survey = self._edit, self._survey
        lasts = (last for name in group for last in self._norms_of[name])
        norms = {last: norm for last in lasts if (norm := self._patterns.ending_at(last))}
        inside = {op for norm in norms.values() for op in norm.ops}
        worst = max(group, key=survey.load)
        given_back = [survey.peak(name) for name in group if self._is_given_back(name, inside)]
        if survey.load(worst) <= max(given_back, default=0) / FP16_MAX:
            return
        # One doubling more than is asked, so that the next input is not thin either.
        exponent = min(math.ceil(math.log2(survey.load(worst) * HEADROOM * 2)), _MOST_EXPONENT)
        self.exponents.update(dict.fromkeys(group, exponent))
        self.norms |= norms
        if op := edit.producer(worst):
            edit.report(
                "stream" if len(norms) > 1 else "product",
                op,
                found=f"{survey.peak(worst):g}",
                done=f"holds it {2**exponent} times smaller",
            )

    def _is_given_back(self, name: str, inside_norms: set[Op]) -> bool:
        """Whether the value must exist at its true size, as it comes in or goes out."""
        edit, source = self._edit, self._edit.producer(name)
        if name in edit.function.body.outputs or source is None or not _slots(edit, source):
            return True
        return any(
            reader not in inside_norms
            and name not in (reader.inputs[key][i] for key, i in _slots(edit, reader))
            for reader in edit.readers.get(name, ())
        )


class _Writer:
    def __init__(self, edit: Edit, survey: Survey, plan: _Plan) -> None:
        self._edit, self._survey, self._folder = edit, survey, Folder(edit)
        self._exponents, self._norms = plan.exponents, plan.norms
        self._small: dict[str, str] = {}  # each value's name at its group's scale

    def write(self) -> None:
        edit = self._edit
        for op in edit.top_ops:
            names = (*variables(op), *(each.name for each in op.outputs))
            if op not in self._norms and not any(name in self._exponents for name in names):
                continue
            edit.replacing(op)
            if norm := self._norms.get(op):
                epsilon = norm.epsilon / 4 ** self._exponents[norm.x]
                write_norm(edit, norm, self._held(norm.x), epsilon)
            elif not (slots := _slots(edit, op)):
                edit.keep(op)
            elif op.type in _PRODUCTS:
                self._product(op, slots)
            else:
                self._same_scale(op, slots)

    def _exponent(self, argument: Argument) -> int:
        return self._exponents.get(argument, 0) if isinstance(argument, str) else 0

    def _held(self, name: str) -> str:
        """A value at its group's scale. One that came at its true size is divided when wanted."""
        if name not in self._small and name in self._exponents:
            self._small[name] = self._times(name, -self._exponents[name])
        return self._small.get(name, name)

    def _times(self, x: Argument, exponent: int, result: Variable | None = None) -> str:
        edit = self._edit
        while abs(exponent) > _MOST_EXPONENT:
            step = int(math.copysign(_MOST_EXPONENT, exponent))
            x, exponent = edit.add("mul", edit.type(x), x=x, y=2.0**step), exponent - step
        return edit.add("mul", result or edit.type(x), x=x, y=2.0**exponent)

    def _scaled_constant(self, argument: Argument, exponent: int) -> str:
        """For a constant that is added or compared, and so may round as its group does."""
        if constant := self._edit.stored(argument):
            return self._edit.constant(scaled(constant, exponent), "", named_after=argument)
        return self._times(argument, exponent)

    def _same_scale(self, op: Op, slots: list[Slot]) -> None:
        exponent = self._exponent(op.outputs[0].name)
        inputs = {key: list(op.inputs[key]) for key, _ in slots}
        for key, index in slots if exponent else ():
            operand = inputs[key][index]
            if self._edit.is_constant(operand):
                inputs[key][index] = self._scaled_constant(operand, -exponent)
            else:
                inputs[key][index] = self._held(str(operand))
        self._finish(op, inputs, exponent)

    def _product(self, op: Op, slots: list[Slot]) -> None:
        inputs = {key: list(op.inputs[key]) for key, _ in slots}
        wanted = self._exponent(op.outputs[0].name)
        exponent = sum(self._exponent(op.inputs[key][index]) for key, index in slots)
        for key, index in slots:
            if isinstance(operand := inputs[key][index], str):
                inputs[key][index] = self._held(operand)
        for key, index in slots:
            operand = op.inputs[key][index]
            if exponent != wanted and (folded := self._folder.fold(operand, exponent - wanted)):
                inputs[key][index], exponent = folded, wanted
        if exponent < wanted:  # it must shrink before it is formed, so its larger operand does
            key, index = max(slots, key=lambda slot: self._size(op.inputs[slot[0]][slot[1]]))
            inputs[key][index] = self._times(inputs[key][index], exponent - wanted)
            exponent = wanted
        if "bias" in op.inputs and exponent:
            inputs["bias"] = [self._scaled_constant(op.inputs["bias"][0], -exponent)]
        self._finish(op, inputs, exponent)

    def _size(self, operand: Argument) -> float:
        if self._edit.is_constant(operand):
            return -1.0
        return self._survey.peak(operand) / 2 ** self._exponent(operand)

    def _finish(self, op: Op, inputs: dict[str, list[Argument]], exponent: int) -> None:
        """Add the op, whose results come out `2**exponent` times too small, and their true size."""
        edit = self._edit
        if not exponent:
            edit.keep(op, inputs)
            return
        results = [Variable(edit.new_name(f"{each.name}_scaled"), each.type) for each in op.outputs]
        edit.keep(op, inputs, results)
        for result, true in zip(results, op.outputs, strict=True):
            if wanted := self._exponent(true.name):
                excess = exponent - wanted
                self._small[true.name] = self._times(result.name, excess) if excess else result.name
            self._times(result.name, exponent, true)
