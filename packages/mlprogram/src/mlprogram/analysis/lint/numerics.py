"""Patterns that give wrong numbers in fp16. Whether they do so on given inputs, a `Trace` shows."""

from collections.abc import Hashable, Iterator
from weakref import WeakKeyDictionary

import numpy as np

from mlprogram import citations
from mlprogram.analysis.dataflow import RESHAPES, SLICES, variables
from mlprogram.analysis.lint.registry import Hit, Subject, rule
from mlprogram.reader.mlpackage.package import Package
from mlprogram.reader.program import Argument, Constant, Op
from mlprogram.types import Array

_VIEWS = RESHAPES | SLICES | {"cast", "tile"}
_SUMS = ("reduce_mean", "reduce_sum")
_TAKE_INFINITY = {
    "clip", "equal", "greater", "greater_equal", "less", "less_equal", "maximum", "minimum",
    "not_equal", "pad", "threshold",
}  # fmt: skip
_MAX_TOPK_AXIS = 65536
_WRONG_BATCH = 10
_NEARBY = 6  # ops between a maximum and the scale that is made from it

# Functions share weights, so each is scanned once for its package.
_scanned: WeakKeyDictionary[Package, dict[Hashable, bool]] = WeakKeyDictionary()


@rule(
    "warning",
    "a norm squares its input in fp16, which overflows for values above 255.9",
    cure="With s = max(|x|, 1), divide x by s before squaring, and divide epsilon by s twice. "
    "Or use layer_norm.",
    source=citations.OMNIVOICE,
)
def fp16_unscaled_norm(subject: Subject) -> Iterator[Hit]:
    for op in subject.fp16_ops("square", "mul", "pow", "reduce_sum_square"):
        sums = [op] if op.type == "reduce_sum_square" else _readers(op, subject, *_SUMS)
        is_norm = _squares(op, subject) and any(_has_root(each, subject) for each in sums)
        if is_norm and not _is_scaled_down(op.inputs["x"][0], subject):
            yield subject.hit(op, op.type)


@rule(
    "warning",
    "a norm divides x by its maximum but not epsilon, as converted nn.RMSNorm does, so it is "
    "wrong for small values, for rows with one large value, and for zeros",
    cure="Write the norm out. With s = max(|x|, 1), divide x by s, and epsilon by s twice.",
    source=citations.coremltools_issue(2821),
)
def torch_norm_epsilon(subject: Subject) -> Iterator[Hit]:
    for op in subject.ops:
        if op.type not in ("square", "mul", "pow") or not _squares(op, subject):
            continue
        division = subject.origin(op.inputs["x"][0])
        if division is None or division.type != "real_div":
            continue
        sums = (
            _readers(op, subject, *_SUMS) if _from_maximum(division.inputs["y"][0], subject) else ()
        )
        for addition in (each for total in sums for each in _readers(total, subject, "add")):
            is_fixed = any(map(subject.is_constant, (*addition.inputs["x"], *addition.inputs["y"])))
            if is_fixed and _has_root(addition, subject):
                yield subject.hit(addition, "a constant epsilon")


@rule(
    "note",
    "attention adds a bias at a batch of 10 or more, which has given wrong results on the GPU",
    cure="Run it on the CPU or the Neural Engine, or in batches of at most 9.",
    source=citations.coremltools_issue(2650),
)
def gpu_attention_batch(subject: Subject) -> Iterator[Hit]:
    for op in subject.ops:
        is_fused = op.type == "scaled_dot_product_attention" and "attn_mask" in op.inputs
        if is_fused or (op.type == "softmax" and _is_biased_attention(op, subject)):
            shape = op.outputs[0].type.shape or ()
            if len(shape) > 3 and (shape[0] or 0) >= _WRONG_BATCH:
                yield subject.hit(op, f"a batch of {shape[0]}", "at most 9")


@rule(
    "warning",
    "log follows softmax in fp16: below about -17 it gives -45440 or minus infinity",
    cure="Write it as z - log(sum(exp(z))) with z = x - max(x).",
    source=citations.coremltools_issue(2728),
)
def fp16_log_softmax(subject: Subject) -> Iterator[Hit]:
    for softmax in subject.fp16_ops("softmax"):
        for op in _readers(softmax, subject, "log"):
            if not _has_epsilon(op, subject):
                yield subject.hit(op, f"the log of {softmax.name}")


@rule(
    "warning",
    "the epsilon of a log or rsqrt is 0 in fp16, and nothing else keeps its operand from 0",
    cure="Add at least 6e-8 to the operand, or clamp it.",
    source=citations.COREMLIT,
)
def fp16_zero_epsilon(subject: Subject) -> Iterator[Hit]:
    for op in subject.fp16_ops("log", "rsqrt"):
        source = subject.origin(op.inputs["x"][0], _VIEWS)
        is_log_softmax = op.type == "log" and source is not None and source.type == "softmax"
        if not (is_log_softmax or _has_epsilon(op, subject) or _is_kept_from_zero(source, subject)):
            yield subject.hit(op, op.type)


@rule(
    "warning",
    "a weight is infinite or NaN in fp16",
    cure="It was probably above 65504 before conversion. Rewrite the step without it.",
    source=citations.COREMLTOOLS,
)
def fp16_infinite_weight(subject: Subject) -> Iterator[Hit]:
    for name, values in _infinite_constants(subject):
        if not _is_mask(values):
            yield Hit(name, f"{np.count_nonzero(~np.isfinite(values))} of {values.size} values")


@rule(
    "warning",
    "a mask holds minus infinity, which gives NaN if it covers a row or is multiplied by 0",
    cure="Mask with -1e4, which also survives adding two masks.",
    source=citations.ANE_TRANSFORMERS,
)
def fp16_infinite_mask(subject: Subject) -> Iterator[Hit]:
    return (Hit(name, "-inf") for name, values in _infinite_constants(subject) if _is_mask(values))


@rule(
    "warning",
    "fused attention in fp16 has crashed the CPU path and broken Neural Engine compilation",
    cure="Write out matmul, mask, softmax and matmul. From torch, pass an explicit scale.",
    source=citations.STABLEHLO,
)
def fp16_fused_attention(subject: Subject) -> Iterator[Hit]:
    for op in subject.ops:
        if op.type == "scaled_dot_product_attention" and op.outputs[0].type.dtype == "float16":
            yield subject.hit(op, op.type)


@rule(
    "warning",
    "the Neural Engine's log-sum-exp does not subtract the maximum, and gives 0 for modest inputs",
    cure="Write out max, sub, exp, sum and log.",
    source=citations.coremltools_issue(2690),
)
def ane_log_sum_exp(subject: Subject) -> Iterator[Hit]:
    for op in subject.fp16_ops("reduce_log_sum_exp"):
        source = subject.origin(op.inputs["x"][0])
        if not (source and source.type == "sub" and _from_maximum(source.inputs["y"][0], subject)):
            yield subject.hit(op, op.type)


@rule(
    "warning",
    "the Neural Engine's softplus drops to 0 above 10.4",
    cure="Write it as relu(x) + log(1 + exp(-|x|)).",
    source=citations.coremltools_issue(2687),
)
def ane_softplus(subject: Subject) -> Iterator[Hit]:
    for op in subject.fp16_ops("softplus"):
        source = subject.origin(op.inputs["x"][0])
        cap = {"clip": "beta", "minimum": "y"}.get(source.type) if source else None
        bound = subject.value(source, cap) if source and cap else None
        if bound is None or bound.max() > 10.4:
            yield subject.hit(op, op.type)


@rule(
    "note",
    "topk runs over more than 65536 values, where its indices have wrapped around",
    cure="Use reduce_argmax, or take the top of each part and merge them on the host.",
    source=citations.COREML_LLM,
)
def ane_topk_index(subject: Subject) -> Iterator[Hit]:
    for op in subject.fp16_ops("topk"):
        axis, shape = subject.value(op, "axis"), subject.shape(op, "x")
        length = shape[-1 if axis is None else axis.item()] if shape else None
        if length and length > _MAX_TOPK_AXIS:
            yield subject.hit(op, f"{length} values", "at most 65536")


def _readers(op: Op, subject: Subject, *types: str) -> list[Op]:
    """The ops of these types that read an op's result, perhaps reshaped or cast."""
    found = []
    for reader in subject.readers.get(op.outputs[0].name, ()):
        if reader.type in types:
            found.append(reader)
        elif reader.type in _VIEWS:
            found += _readers(reader, subject, *types)
    return found


def _is_biased_attention(softmax: Op, subject: Subject) -> bool:
    addition = subject.origin(softmax.inputs["x"][0])
    if addition is None or addition.type != "add" or not _readers(softmax, subject, "matmul"):
        return False
    terms = (subject.origin(name, _VIEWS | {"mul", "real_div"}) for name in variables(addition))
    return any(term is not None and term.type == "matmul" for term in terms)


def _squares(op: Op, subject: Subject) -> bool:
    if op.type == "pow":
        exponent = subject.value(op, "y")
        return exponent is not None and bool((exponent == 2).all())
    return op.type != "mul" or op.inputs["x"] == op.inputs["y"]


def _has_root(op: Op, subject: Subject, steps: int = 3) -> bool:
    """Whether a sum's root is taken, perhaps once it is scaled and has gained an epsilon."""
    onward = _readers(op, subject, "add", "clip", "maximum", "mul", "real_div") if steps else ()
    is_root = bool(_readers(op, subject, "pow", "rsqrt", "sqrt"))
    return is_root or any(_has_root(each, subject, steps - 1) for each in onward)


def _is_scaled_down(argument: Argument, subject: Subject) -> bool:
    """Whether a value was divided by its maximum, or by a constant that the author chose."""
    op = subject.origin(argument)
    if op is not None and op.type == "sub":  # a variance squares x - mean
        op = subject.origin(op.inputs["x"][0])
    if op is None or op.type not in ("mul", "real_div"):
        return op is not None and op.type in ("clip", "sigmoid", "tanh")
    for side in "xy" if op.type == "mul" else "y":
        factor = subject.value(op, side)
        if factor is None and _from_maximum(op.inputs[side][0], subject):
            return True
        if factor is not None and factor.size == 1:
            return bool(abs(factor) < 1 if op.type == "mul" else abs(factor) > 1)
    return False


def _from_maximum(argument: Argument, subject: Subject, steps: int = _NEARBY) -> bool:
    """Whether a value is made from a `reduce_max` by a few ops that keep its shape."""
    op = subject.origin(argument, _VIEWS)
    if op is None or op.type == "reduce_max":
        return op is not None
    shape = op.outputs[0].type.shape
    sources = [name for name in variables(op) if not subject.is_constant(name)]
    keeps_shape = all(subject.type(name).shape == shape for name in sources)
    return bool(steps and keeps_shape) and any(
        _from_maximum(name, subject, steps - 1) for name in sources
    )


def _has_epsilon(op: Op, subject: Subject) -> bool:
    epsilon = subject.value(op, "epsilon")
    return epsilon is not None and bool(epsilon.astype(np.float16) > 0)


def _is_kept_from_zero(op: Op | None, subject: Subject) -> bool:
    """Whether the op that made a value looks like a guard: a floor, a sum, or a sum of exps."""
    if op is None:
        return False
    if op.type in _SUMS:
        term = subject.origin(op.inputs["x"][0], _VIEWS)
        return term is not None and (term.type == "exp" or _is_kept_from_zero(term, subject))
    if op.type in ("add", "clip", "maximum"):
        floors = (subject.value(op, name) for name in ("x", "y", "alpha"))
        return all(floor is None or floor.astype(np.float16).min() > 0 for floor in floors)
    return False


def _infinite_constants(subject: Subject) -> Iterator[tuple[str, Array]]:
    """Stored fp16 values that are not all finite, unless they only bound or are compared."""
    scanned = _scanned.setdefault(subject.package, {})
    for op in subject.function.body.walk():
        for argument in (each for arguments in op.inputs.values() for each in arguments):
            if not isinstance(argument, Constant) or argument.type.dtype != "float16":
                continue
            if argument.is_absent:
                subject.unread += 1
                continue
            if argument.key not in scanned:
                scanned[argument.key] = _is_finite(argument)
            if not scanned[argument.key]:
                name = op.outputs[0].name if op.outputs else op.name
                users = subject.readers.get(name, ()) if op.type == "const" else [op]
                if any(user.type not in _TAKE_INFINITY for user in users):
                    yield name, argument.read()


def _is_finite(constant: Constant) -> bool:
    """Two integer maxima find every exponent of all ones, with no copy of a large weight."""
    bits = constant.read().reshape(-1).view(np.uint16)
    return bool(bits.max(initial=0) < 0xFC00 and bits.view(np.int16).max(initial=0) < 0x7C00)


def _is_mask(values: Array) -> bool:
    return bool(((values == 0) | (values == -np.inf)).all())
