"""Will it stay on the Neural Engine? Rules about ops, their precision and their weights."""

from collections.abc import Iterator

from mlprogram import citations
from mlprogram.analysis.dataflow import CONVOLUTIONS, LOOKUPS, MOVES, variables
from mlprogram.analysis.lint.chips import MAX_POOL_WIDTH, first_with
from mlprogram.analysis.lint.registry import Hit, Subject, rule
from mlprogram.reader.program import Op

_NO_PATH = {
    "acos", "acosh", "argsort", "asin", "asinh", "atanh", "band_part", "cond", "cosh",
    "crop_resize", "cumsum", "gru", "list_gather", "list_length", "list_read", "list_scatter",
    "list_write", "logical_or", "logical_xor", "lstm", "make_list", "mod", "non_zero", "one_hot",
    "random_bernoulli", "random_categorical", "random_normal", "range_1d", "reduce_prod",
    "reverse_sequence", "rnn", "scatter", "scatter_along_axis", "scatter_nd", "shape", "sinh",
    "sliding_windows", "tan", "while_loop",
}  # fmt: skip
_INDEXED_BY = {"gather": "indices", "slice_by_index": "begin", "slice_by_size": "begin"}


def _dtypes(op: Op, subject: Subject) -> set[str]:
    """Those of the values that an op takes and gives at run time."""
    operands = (subject.type(name) for name in variables(op) if not subject.is_constant(name))
    return {type.dtype for type in (*operands, *(output.type for output in op.outputs))}


def _is_unsupported(op: Op, subject: Subject) -> bool:
    # Not a mere note on older chips, like the other ops that they lack: none is known to have it.
    return op.type in _NO_PATH or (op.type == "logical_and" and op.type in subject.limits.lacks)


def _is_integer_work(op: Op, subject: Subject) -> bool:
    """Whether an op gives int32, or computes on it. To take an int32 index is neither."""
    operands = (subject.type(each) for each in op.inputs.get("x", ()))
    return any(t.dtype == "int32" for t in (*operands, *(each.type for each in op.outputs[:1])))


def _has_run_time_index(op: Op, subject: Subject) -> bool:
    return op.type in _INDEXED_BY and not subject.is_constant(op.inputs[_INDEXED_BY[op.type]][0])


def _is_edge_work(op: Op, subject: Subject) -> bool:
    """Whether the CPU only fetches or indexes, on the way into or out of the graph."""
    if op not in subject.edge or _is_unsupported(op, subject):
        return False
    return (
        _is_integer_work(op, subject)
        or _has_run_time_index(op, subject)
        or (op.type in LOOKUPS and op.type in subject.limits.lacks)
        or (op.type in LOOKUPS | MOVES and "float32" in _dtypes(op, subject))
    )


@rule(
    "warning",
    "an op computes in fp32, which only the CPU and GPU have",
    cure="Compute in fp16. If the values do not fit, rescale them.",
    source=citations.TYPED_EXECUTION,
    obstacle=True,
)
def ane_fp32(subject: Subject) -> Iterator[Hit]:
    for op in subject.ops:
        is_entry = op.type == "cast" and op in subject.edge
        if "float32" in _dtypes(op, subject) and not (is_entry or _is_edge_work(op, subject)):
            yield subject.hit(op, op.type)


@rule(
    "warning",
    "the Neural Engine has no such op",
    cure="Compute it on the host and pass it in, or rewrite it: mul for logical_and, "
    "slice_update for scatter, a triangular matmul for cumsum, a constant for shape and range_1d.",
    source=citations.ANE_GUIDE,
    obstacle=True,
)
def ane_unsupported_op(subject: Subject) -> Iterator[Hit]:
    for op in subject.ops:
        if _is_unsupported(op, subject):
            inside = (each for block in op.blocks for each in block.walk() if not each.is_constant)
            yield Hit(subject.name_of(op), op.type, ops=(op, *inside))


@rule(
    "note",
    "lookups, argmax and index arithmetic at the graph's edge are left to the CPU",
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
    obstacle=True,
)
def ane_chip_dependent_op(subject: Subject) -> Iterator[Hit]:
    for op in subject.ops:
        is_named_elsewhere = _is_unsupported(op, subject) or _has_run_time_index(op, subject)
        if op.type in subject.limits.lacks and not (
            is_named_elsewhere or _is_edge_work(op, subject)
        ):
            yield subject.hit(op, f"{op.type} (from the {first_with(op.type)})")


@rule(
    "warning",
    "an op gives int32 or computes on it between two products, which only the CPU and GPU can do",
    cure="Keep index arithmetic, argmax and casts to int32 before the first product or after the "
    "last, or split the model there.",
    source=citations.M4_STUDY,
    obstacle=True,
)
def ane_integer_op(subject: Subject) -> Iterator[Hit]:
    for op in subject.ops:
        if op not in subject.edge and _is_integer_work(op, subject) and op.type not in _NO_PATH:
            yield subject.hit(op, op.type)


@rule(
    "warning",
    "a gather or a slice between two products has an index that is known only at run time",
    cure="Make the index a constant, multiply by a one-hot matrix, or select on the host.",
    source=citations.M4_STUDY,
    obstacle=True,
)
def ane_run_time_index(subject: Subject) -> Iterator[Hit]:
    for op in subject.ops:
        if op not in subject.edge and _has_run_time_index(op, subject):
            yield subject.hit(op, op.type)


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
    "a convolution's kernel is wider or taller than the Neural Engine takes",
    cure="Split it into smaller convolutions and add their results.",
    source=citations.ANE_GUIDE,
    obstacle=True,
)
def ane_conv_kernel(subject: Subject) -> Iterator[Hit]:
    for op in _convolutions(subject):
        most = {"width": subject.limits.kernel_width, "height": subject.limits.kernel_height}
        for side, size in zip(most, reversed(subject.shape(op, "weight")[2:]), strict=False):
            if (size or 0) > most[side]:
                yield subject.hit(op, f"{side} {size}", f"at most {most[side]}")


@rule(
    "warning",
    "a max_pool's window is wider than the Neural Engine takes",
    cure="Pool twice with narrower windows: two of 7 with a stride of 1 make one of 13.",
    source=citations.M4_STUDY,
    obstacle=True,
)
def ane_pool_window(subject: Subject) -> Iterator[Hit]:
    for op in (op for op in subject.ops if op.type == "max_pool"):
        window = subject.value(op, "kernel_sizes")
        if window is not None and window[-1] > MAX_POOL_WIDTH:
            yield subject.hit(op, f"width {window[-1]}", f"at most {MAX_POOL_WIDTH}")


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


@rule(
    "note",
    "3-bit palettes have been seen on the Neural Engine of an M6 under macOS 27, but on no iPhone",
    cure="Replay the bundle on the oldest device that you support, or use 4 bits.",
    source=citations.ANEMLL_FORGE,
)
def ane_three_bits(subject: Subject) -> Iterator[Hit]:
    for op in subject.constant_ops:
        if op.type == "constexpr_lut_to_dense" and subject.shape(op, "lut")[-2:] == (8, 1):
            yield from _weight_hit(op, subject, "a 3-bit palette")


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
