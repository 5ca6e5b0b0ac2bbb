"""Arguments that the converter lets through, and that Core ML refuses or reads unlike torch."""

from collections.abc import Iterator

from mlprogram import citations
from mlprogram.analysis.lint.registry import Hit, Subject, rule


@rule(
    "error",
    "a reflect or replicate pad is on an axis before the last two, or is longer than its axis",
    cure="Transpose that axis to the end and pad it there. Pad a long way in several steps.",
    source=f"{citations.COREMLTOOLS}/pull/2701",
)
def load_pad_mode(subject: Subject) -> Iterator[Hit]:
    for op in (op for op in subject.ops if op.type == "pad"):
        mode, amounts = subject.value(op, "mode"), subject.value(op, "pad")
        if mode is None or amounts is None or (name := mode.item()) == "constant":
            continue
        longest = amounts.reshape(-1, 2).max(1).tolist()
        axes = zip(reversed(longest), reversed(subject.shape(op, "x")), strict=False)
        for back, (amount, size) in enumerate(axes, 1):
            if amount and back > 2:
                yield subject.hit(op, f"{name} on axis -{back}", "axis -1 or -2")
            elif size and amount > (most := size - (name == "reflect")):
                yield subject.hit(op, f"{name} by {amount}", f"at most {most}")


@rule(
    "note",
    "an average's last window hangs over the edge, where Core ML counts zeros and torch does not",
    cure="In torch, pass count_include_pad=False, or pad the input to a whole number of windows.",
    source=f"{citations.COREMLTOOLS}/pull/2844",
)
def torch_pool_overhang(subject: Subject) -> Iterator[Hit]:
    for op in (op for op in subject.ops if op.type == "avg_pool"):
        if not subject.value(op, "ceil_mode") or subject.value(op, "exclude_padding_from_average"):
            continue
        kernel, strides, pad = (subject.value(op, n) for n in ("kernel_sizes", "strides", "pad"))
        sizes = zip(subject.shape(op, "x")[2:], (op.outputs[0].type.shape or ())[2:], strict=False)
        for axis, (size, windows) in enumerate(sizes):
            if size and windows and kernel is not None:
                end = (windows - 1) * (1 if strides is None else strides[axis]) + kernel[axis]
                if (
                    over := end - size - (0 if pad is None else pad.reshape(-1, 2)[axis].sum())
                ) > 0:
                    yield subject.hit(op, f"{over} of {kernel[axis]} values past the edge")
