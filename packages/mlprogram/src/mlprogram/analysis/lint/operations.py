"""Will it stay on the Neural Engine? Rules about ops, their precision and their weights."""

from collections.abc import Iterator

from mlprogram import citations
from mlprogram.analysis.dataflow import CONVOLUTIONS, LOOKUPS, MOVES, variables
from mlprogram.analysis.lint.registry import Hit, Subject, rule
from mlprogram.reader.program import Op

_NO_PATH = {
    "acos", "acosh", "asin", "asinh", "atanh", "band_part", "cond", "cosh", "gru", "list_gather",
    "list_length", "list_read", "list_scatter", "list_write", "logical_and", "logical_or",
    "logical_xor", "lstm", "make_list", "mod", "non_zero", "one_hot", "random_bernoulli",
    "random_categorical", "random_normal", "range_1d", "reduce_prod", "reverse_sequence", "rnn",
    "scatter", "scatter_along_axis", "scatter_nd", "shape", "sinh", "sliding_windows", "tan",
    "while_loop",
}  # fmt: skip
_CHIP_DEPENDENT = LOOKUPS | {"argsort", "cos", "sin", "topk"}
_FIRST_CHIP = {"sin": "A15", "cos": "A15"}
_MAX_KERNEL_WIDTH = 13


def _dtypes(op: Op, subject: Subject) -> set[str]:
    """Those of the values that an op takes and gives at run time."""
    operands = (subject.type(name) for name in variables(op) if not subject.is_constant(name))
    return {type.dtype for type in (*operands, *(output.type for output in op.outputs))}


def _is_edge_work(op: Op, subject: Subject) -> bool:
    """Whether an op only fetches, converts or indexes, on the way into or out of the graph."""
    if op not in subject.edge or op.type in _NO_PATH:
        return False
    dtypes = _dtypes(op, subject)
    converts = op.type == "cast" or (op.type in MOVES and "float32" in dtypes)
    return op.type in LOOKUPS or converts or not dtypes & {"float16", "float32"}


@rule(
    "warning",
    "an op computes in fp32, which only the CPU and GPU have",
    cure="Compute in fp16. If the values do not fit, rescale them.",
    source=citations.TYPED_EXECUTION,
    obstacle=True,
)
def ane_fp32(subject: Subject) -> Iterator[Hit]:
    for op in subject.ops:
        if "float32" in _dtypes(op, subject) and not _is_edge_work(op, subject):
            yield subject.hit(op, op.type)


@rule(
    "warning",
    "the Neural Engine has no such op",
    cure="Compute it on the host and pass it in, or rewrite it: mul for logical_and, "
    "slice_update for scatter, a constant for shape and range_1d.",
    source=citations.ANE_GUIDE,
    obstacle=True,
)
def ane_unsupported_op(subject: Subject) -> Iterator[Hit]:
    return (subject.hit(op, op.type) for op in subject.ops if op.type in _NO_PATH)


@rule(
    "note",
    "lookups, casts and index arithmetic at the graph's edge are left to the CPU",
    cure="None is needed unless they cost too much. Then pass in fp16 embeddings.",
    source=citations.COREAI_MODELS,
)
def ane_edge_op(subject: Subject) -> Iterator[Hit]:
    return (subject.hit(op, op.type) for op in subject.ops if _is_edge_work(op, subject))


@rule(
    "note",
    "only newer Neural Engines have this op",
    cure="For older chips, pass in tables such as RoPE's, and select on the host.",
    source=citations.ANE_GUIDE,
)
def ane_chip_dependent_op(subject: Subject) -> Iterator[Hit]:
    for op in subject.ops:
        if op.type in _CHIP_DEPENDENT and not _is_edge_work(op, subject):
            yield subject.hit(op, f"{op.type} (from {_FIRST_CHIP.get(op.type, 'A14')})")
        elif op.type == "cast" and op.outputs[0].type.dtype == "int32" and op not in subject.edge:
            yield subject.hit(op, "cast to int32 (not on M1)")


@rule(
    "note",
    "an int32 op follows an argmax, which has made the compiler reject a program",
    cure="Return the argmax as it is, and do the rest on the host.",
    source=citations.INKEAR,
)
def ane_op_after_argmax(subject: Subject) -> Iterator[Hit]:
    for argmax in (op for op in subject.ops if op.type == "reduce_argmax"):
        for op in subject.readers.get(argmax.outputs[0].name, ()):
            if op.outputs and op.outputs[0].type.dtype == "int32":
                yield subject.hit(op, op.type)


@rule(
    "note",
    "a convolution's stride or dilation is slow on the Neural Engine",
    cure="Use products of 2 and 3, and with palettized weights a stride of at most 2.",
    source=citations.COREAI_MODELS,
)
def ane_conv_stride(subject: Subject) -> Iterator[Hit]:
    for op in _convolutions(subject):
        weight = subject.producer(op.inputs["weight"][0])
        is_palettized = weight is not None and weight.type == "constexpr_lut_to_dense"
        for setting in ("stride", "dilation"):
            steps = subject.value(op, f"{setting}s")
            for step in () if steps is None else steps.reshape(-1).tolist():
                if step > 0 and 6 ** step.bit_length() % step:  # it has another prime factor
                    yield subject.hit(op, f"{setting} {step}")
                elif setting == "stride" and step > 2 and is_palettized:
                    yield subject.hit(op, f"stride {step} with a palette")


@rule(
    "note",
    "a convolution's kernel is wider than older Neural Engines take",
    cure="Split it into narrower convolutions and add their results.",
    source=citations.ANE_GUIDE,
    obstacle=True,
)
def ane_conv_kernel(subject: Subject) -> Iterator[Hit]:
    for op in _convolutions(subject):
        if (width := subject.shape(op, "weight")[-1] or 0) > _MAX_KERNEL_WIDTH:
            yield subject.hit(op, f"width {width}", "at most 13")


@rule(
    "warning",
    "a weight is quantized in blocks, a form meant for the GPU",
    cure="Quantize per channel, or palettize.",
    source=citations.OPTIMIZATION,
    obstacle=True,
)
def ane_block_quantization(subject: Subject) -> Iterator[Hit]:
    for op in subject.constant_ops:
        if _has_block_scales(op, subject) and not _scales_a_palette(op, subject):
            yield from _weight_hit(op, subject, f"scales {list(subject.shape(op, 'scale'))}")


@rule(
    "note",
    "a palette for each block of a row, or one followed by block scales, has failed with error -14",
    cure="Use one palette for the tensor, or one for each group of channels.",
    source=citations.COREML_LLM,
    obstacle=True,
)
def ane_block_palette(subject: Subject) -> Iterator[Hit]:
    for op in subject.constant_ops:
        if op.type == "constexpr_lut_to_dense":
            groups = subject.shape(op, "lut")[:-2]
            if sum(count != 1 for count in groups) > 1:
                yield from _weight_hit(op, subject, f"palettes {list(groups)}")
        elif _has_block_scales(op, subject) and _scales_a_palette(op, subject):
            yield from _weight_hit(op, subject, f"scales {list(subject.shape(op, 'scale'))}")


def _convolutions(subject: Subject) -> Iterator[Op]:
    return (op for op in subject.ops if op.type in CONVOLUTIONS)


def _has_block_scales(op: Op, subject: Subject) -> bool:
    """Whether there are more scales, or fewer, than one for the tensor or for each channel."""
    if not op.type.endswith("blockwise_shift_scale"):
        return False
    axes = zip(subject.shape(op, "scale"), op.outputs[0].type.shape or (), strict=False)
    split = [(blocks, size) for blocks, size in axes if blocks != 1]
    return len(split) > 1 or any(blocks != size for blocks, size in split)


def _scales_a_palette(op: Op, subject: Subject) -> bool:
    source = subject.producer(op.inputs["data"][0]) if "data" in op.inputs else None
    return source is not None and source.type == "constexpr_lut_to_dense"


def _weight_hit(op: Op, subject: Subject, found: str) -> Iterator[Hit]:
    """A hit on the ops that compute with a weight. A table that is only looked up is no matter."""
    users, pending = [], [op]
    while pending:
        for output in pending.pop().outputs:
            for reader in subject.readers.get(output.name, ()):
                if reader.type.startswith("constexpr_"):
                    pending.append(reader)
                elif reader.type not in LOOKUPS:
                    users.append(reader)
    if users:
        yield Hit(op.outputs[0].name, found, ops=users)
