"""Rules about state on the Neural Engine. Most of these end in error -14: no execution plan."""

import math
import statistics
from collections.abc import Iterator

from mlprogram import citations
from mlprogram.analysis.dataflow import RESHAPES, SLICES
from mlprogram.analysis.lint.loading import range_inputs
from mlprogram.analysis.lint.registry import Hit, Subject, rule
from mlprogram.analysis.lint.writes import MAX_STATES
from mlprogram.reader.program import Argument, Op

_WIDTH_STEP = 32
_VIEWS = RESHAPES | SLICES | {"cast"}
_TOOL_VERSION = "com.github.apple.coremltools.version"


@rule(
    "warning",
    "a state's last axis is not a multiple of 32",
    cure="Pad that axis, or put an axis that is a multiple of 32 last.",
    source=citations.coremltools_issue(2631),
    obstacle=True,
)
def ane_state_width(subject: Subject) -> Iterator[Hit]:
    for name, feature in subject.signature.states.items():
        if feature.shape and (width := feature.shape[-1]) % _WIDTH_STEP:
            yield Hit(name, str(width), f"a multiple of 32, such as {width + -width % _WIDTH_STEP}")


@rule(
    "note",
    "a function has more than two states, which has failed at the first prediction",
    cure="Stack the layers' caches into one or two states.",
    source=citations.COREML_LLM,
    obstacle=True,
)
def ane_state_count(subject: Subject) -> Iterator[Hit]:
    if (count := len(subject.signature.states)) > MAX_STATES:
        yield Hit(None, f"{count} states", "at most 2")


@rule(
    "warning",
    "a function has both state and a range of input shapes, which has left no execution plan",
    cure="Fix the shapes, with one package for prefill and one for decode, or use cpuAndGPU.",
    source=citations.coremltools_issue(2325),
    obstacle=True,
)
def ane_state_with_range(subject: Subject) -> Iterator[Hit]:
    for name in range_inputs(subject.signature) if subject.signature.states else ():
        yield Hit(name, f"a range on {name}")


@rule(
    "note",  # reports conflict: Gemma 4's failed, and Anemll's Qwen3 runs on an iPhone 15 Pro Max
    "one of several functions has state and takes several tokens, which an iPhone has failed to "
    "compile",
    cure="If it fails to load, ship prefill as a package of its own.",
    source=citations.COREML_LLM,
)
def ane_state_multifunction(subject: Subject) -> Iterator[Hit]:
    if subject.signature.states and len(subject.package.description.functions) > 1:
        # Not the greatest: a product on blocks of each token's features has many more rows.
        rows = [_positions(op) for op in subject.ops if subject.is_projection(op)]
        if (tokens := statistics.median_low(rows or [1])) > 1:
            yield Hit(None, f"{tokens} tokens a call in {subject.function.name}", "1")


@rule(
    "warning",
    "a state is shifted by slicing and concatenating it",
    cure="Write in place: slice_update at an int32 position, or a one-hot blend.",
    source=citations.COREML_LLM,
    obstacle=True,
)
def ane_state_shift(subject: Subject) -> Iterator[Hit]:
    for write in (op for op in subject.ops if op.type == "write_state"):
        state = write.inputs["input"]
        written = subject.origin(write.inputs["data"][0], _VIEWS)
        if written is not None and written.type == "slice_update":
            written = subject.origin(written.inputs["update"][0], _VIEWS)
        if written is None or written.type != "concat":
            continue
        if any(_state_behind(each, subject) == state for each in written.inputs["values"]):
            yield Hit(str(state[0]), f"concat {written.name}")


@rule(
    "note",
    "a model with state and 4-bit palettes, built by coremltools 9.0, has crashed after 100 calls",
    cure="Run several hundred calls on a device. If it crashes, use 6 or 8 bits.",
    source=citations.coremltools_issue(2716),
)
def ane_state_palette(subject: Subject) -> Iterator[Hit]:
    metadata = subject.package.spec.description.metadata.userDefined
    if subject.signature.states and metadata.get(_TOOL_VERSION, "").startswith("9.0"):
        for op in subject.constant_ops:
            if op.type == "constexpr_lut_to_dense" and subject.shape(op, "lut")[-2:-1] == (16,):
                yield Hit(op.outputs[0].name, "a 4-bit palette")


def _state_behind(argument: Argument, subject: Subject) -> tuple[Argument, ...] | None:
    """The state that a value is a part of."""
    op = subject.origin(argument, _VIEWS)
    return op.inputs["input"] if op is not None and op.type == "read_state" else None


def _positions(projection: Op) -> int:
    """How many positions a projection is applied to. A flexible axis has at least two."""
    shape = list(projection.outputs[0].type.shape or (1, 1))
    del shape[1 if projection.type == "conv" else -1]
    return math.prod(size or 2 for size in shape)
