"""Will it stay on the Neural Engine? Rules about sizes and shapes."""

import math
from collections.abc import Iterator, Sequence

from mlprogram import citations
from mlprogram.analysis.costs import contraction
from mlprogram.analysis.dataflow import CONVOLUTIONS, LOOKUPS, SLICES, variables
from mlprogram.analysis.lint.chips import MAX_CHANNELS
from mlprogram.analysis.lint.loading import range_inputs
from mlprogram.analysis.lint.registry import Hit, Subject, rule

_MAX_PACKAGE_BYTES = 10**9
_ROW_BYTES = 64
_LEAST_WASTE = 16 * 1024
_ITEM_BYTES = {"int8": 1, "float16": 2}

Shape = tuple[int | None, ...]


@rule(
    "warning",
    "the package is over 1 GB, where an iPhone silently leaves the Neural Engine",
    cure="Compress the weights, or split the model into chunks.",
    source=citations.MODEL_UTILITIES,
    obstacle=True,
)
def ane_package_size(subject: Subject) -> Iterator[Hit]:
    size = sum(file.stat().st_size for file in subject.package.path.rglob("*") if file.is_file())
    size += sum(each.length for each in subject.package.absent_weights)
    if size >= _MAX_PACKAGE_BYTES:
        yield Hit(None, f"{size / 1e9:.2f} GB", "under 1 GB")


@rule(
    "warning",
    "an input has a range of shapes, and the Neural Engine needs fixed ones",
    cure="Use one function for each length, or listed shapes. From iOS 17.4 an app may instead "
    "load it with the hint that reshapes are infrequent.",
    source=citations.FLEXIBLE_INPUTS,
    obstacle=True,
)
def ane_range_shape(subject: Subject) -> Iterator[Hit]:
    if names := range_inputs(subject.signature):
        flexible = {name for name, shape in _tensors(subject) if None in shape}
        ops = [
            op
            for op in subject.ops
            if not flexible.isdisjoint((*variables(op), *(each.name for each in op.outputs)))
        ]
        yield from (Hit(name, f"a range on {name}", ops=ops) for name in names)


@rule(
    "warning",
    "an axis is longer than the Neural Engine takes",
    cure="Fold it into rows, or split the op. Tables and a projection's outputs may be long.",
    source=citations.ANE_GUIDE,
    obstacle=True,
)
def ane_axis_limit(subject: Subject) -> Iterator[Hit]:
    limits, channels = subject.limits, _output_channels(subject)
    for name, shape in _tensors(subject):
        shapes: list[Sequence[int | None]] = [shape]
        if (feature := subject.signature.inputs.get(name)) is not None:
            shapes += [[high for _, high in feature.ranges], *feature.enumerated]
        for what, axes, most in (
            ("width or height", slice(-2, None), limits.width),
            ("an axis of", slice(-2), MAX_CHANNELS),
        ):
            long = {size for each in shapes for size in each[axes] if size and size > most}
            if (long := long - channels.get(name, set())) and not _is_table(name, subject):
                yield _tensor_hit(name, subject, f"{what} {max(long)}", f"at most {most}")
    for op in subject.ops:
        if op.type in ("einsum", "linear", "matmul"):
            if (length := contraction(op, subject) or 0) > limits.contraction:
                yield subject.hit(op, f"a sum over {length} terms", f"at most {limits.contraction}")
        elif op.type in CONVOLUTIONS:
            outputs = () if subject.is_projection(op) else (op.outputs[0].type.shape or ())[1:2]
            count = max(filter(None, (*subject.shape(op, "x")[1:2], *outputs)), default=0)
            if count > MAX_CHANNELS:
                yield subject.hit(op, f"{count} channels", "at most 65536")


@rule(
    "warning",
    "a tensor has an axis of length 0",
    cure="Leave the empty tensor out of the graph, such as a cache with nothing in it yet.",
    source=citations.ANE_GUIDE,
    obstacle=True,
)
def ane_empty_axis(subject: Subject) -> Iterator[Hit]:
    for name, shape in _tensors(subject):
        if 0 in shape:
            yield _tensor_hit(name, subject, f"shape {list(shape)}")


@rule(
    "warning",
    "a matmul has five axes",
    cure="Merge two of the batch axes.",
    source=citations.ANE_GUIDE,
    obstacle=True,
)
def ane_matmul_rank(subject: Subject) -> Iterator[Hit]:
    for op in subject.ops:
        if op.type == "matmul" and max(len(subject.shape(op, each)) for each in "xy") > 4:
            yield subject.hit(op, "rank 5", "at most 4")


@rule(
    "note",
    "a short last axis of an input or output is padded to 64 bytes, which wastes memory",
    cure="Put a long axis last, as the sequence is in (batch, channels, 1, sequence).",
    source=citations.COREAI_MODELS,
)
def ane_padded_feature(subject: Subject) -> Iterator[Hit]:
    for name, feature in (*subject.signature.inputs.items(), *subject.signature.outputs.items()):
        if feature.shape and not feature.ranges:
            row = feature.shape[-1] * _ITEM_BYTES.get(feature.dtype, 4)
            waste = math.prod(feature.shape[:-1]) * (_ROW_BYTES - row)
            if 0 < row <= _ROW_BYTES // 2 and waste >= _LEAST_WASTE:
                found = f"{list(feature.shape)} takes {_ROW_BYTES / row:.3g} times its size"
                yield Hit(name, found)


def _tensors(subject: Subject) -> Iterator[tuple[str, Shape]]:
    """Every input, state and computed value."""
    computed = (output for op in subject.ops for output in op.outputs)
    return ((v.name, v.type.shape or ()) for v in (*subject.function.body.inputs, *computed))


def _tensor_hit(name: str, subject: Subject, found: str, expected: str | None = None) -> Hit:
    ops = filter(None, (subject.producer(name), *subject.readers.get(name, ())))
    return Hit(subject.public_name(name), found, expected, tuple(ops))


def _is_table(name: str, subject: Subject) -> bool:
    """Whether a value is only ever looked up in, perhaps after a cast."""
    readers = subject.readers.get(name)
    return bool(readers) and all(
        op.type in LOOKUPS and op.inputs["x"] == (name,)
        if op.type != "cast"
        else _is_table(op.outputs[0].name, subject)
        for op in readers or ()
    )


def _output_channels(subject: Subject) -> dict[str, set[int | None]]:
    """For each value, the lengths of axes that hold a projection's or a convolution's outputs."""
    channels: dict[str, set[int | None]] = {}
    for op in subject.ops:
        inherited = {size for name in variables(op) for size in channels.get(name, ())}
        for output in op.outputs:
            shape = output.type.shape or ()
            if op.type in CONVOLUTIONS:
                channels[output.name] = {*shape[1:2]}
            elif subject.is_projection(op):
                channels[output.name] = {*shape[-1:]}
            elif inherited and (op.type == "concat" or op.type in SLICES):
                # Joined or cut, such an axis has another length and is still the same axis.
                source = subject.shape(op, "values" if op.type == "concat" else "x")
                axes = zip(reversed(source), reversed(shape), strict=False)
                channels[output.name] = {new for old, new in axes if old in inherited - {1}}
            elif inherited:
                channels[output.name] = inherited.intersection(shape)
    return channels
