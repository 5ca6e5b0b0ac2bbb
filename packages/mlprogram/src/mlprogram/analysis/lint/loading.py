"""Will Core ML load it? These rules hold for every compute unit."""

import re
from collections.abc import Iterator

from mlprogram import citations
from mlprogram.analysis.dataflow import RESHAPES
from mlprogram.analysis.lint.registry import Hit, Subject, rule
from mlprogram.reader.program import Argument
from mlprogram.reader.signature import Signature

_IOS_18 = 9
_MAX_RANK = 5
_MAX_ENUMERATED = 128
_CARRIES = {"slice_update": "update", "cast": "x", **dict.fromkeys(RESHAPES, "x")}


def range_inputs(signature: Signature) -> list[str]:
    inputs = signature.inputs.items()
    return [name for name, feature in inputs if any(low != high for low, high in feature.ranges)]


def _enumerated_inputs(signature: Signature) -> dict[str, int]:
    """How many shapes each input lists, if it lists several."""
    counts = {name: len(feature.enumerated) for name, feature in signature.inputs.items()}
    return {name: count for name, count in counts.items() if count > 1}


@rule(
    "error",
    "the package uses something that its specification version does not have",
    cure="Convert with a later minimum_deployment_target. States and functions need iOS 18.",
    source=citations.COREMLTOOLS,
)
def load_spec_version(subject: Subject) -> Iterator[Hit]:
    version = subject.package.description.specification_version
    needs = {f"opset CoreML{subject.function.opset}": subject.function.opset + 1}
    if subject.signature.states:
        needs["a state"] = _IOS_18
    if subject.package.spec.description.functions:
        needs["named functions"] = _IOS_18
    for what, needed in needs.items():
        if version < needed:
            yield Hit(None, f"version {version} with {what}", f"version {needed} or later")


@rule(
    "error",
    "a tensor has more than five axes",
    cure="Merge axes with a reshape, or drop the batch axis.",
    source=citations.COREMLTOOLS,
)
def load_rank(subject: Subject) -> Iterator[Hit]:
    for name in (*(each.name for each in subject.function.body.inputs), *subject.producers):
        rank = len(subject.type(name).shape or ())
        readers = subject.readers.get(name, ())
        is_packed = subject.is_constant(name) and all(
            reader.type.startswith("constexpr_") for reader in readers
        )
        if rank > _MAX_RANK and not is_packed:
            yield Hit(name, f"rank {rank}", "at most 5")


@rule(
    "error",
    "a state is not fp16, or its shape is not fixed",
    cure="Declare it as fp16 at its largest shape, and cast after reading it.",
    source=citations.COREMLTOOLS,
)
def load_state_type(subject: Subject) -> Iterator[Hit]:
    for name, feature in subject.signature.states.items():
        if wrong := {feature.dtype, subject.type(name).dtype} - {"float16"}:
            yield Hit(name, min(wrong), "float16")
        if feature.ranges or len(feature.enumerated) > 1:
            yield Hit(name, "a flexible shape", "a fixed shape")


@rule(
    "error",
    "an input's range has no upper bound",
    cure="Give each RangeDim an upper_bound.",
    source=citations.FLEXIBLE_INPUTS,
)
def load_unbounded_range(subject: Subject) -> Iterator[Hit]:
    for name, feature in subject.signature.inputs.items():
        for axis, (_, high) in enumerate(feature.ranges):
            if high is None:
                yield Hit(name, f"no bound on axis {axis}")


@rule(
    "error",
    "an input lists more than 128 shapes",
    cure="Pad to fewer lengths, or use a range.",
    source=citations.FLEXIBLE_INPUTS,
)
def load_enumerated_count(subject: Subject) -> Iterator[Hit]:
    for name, count in _enumerated_inputs(subject.signature).items():
        if count > _MAX_ENUMERATED:
            yield Hit(name, f"{count} shapes", "at most 128")


@rule(
    "error",
    "several inputs list shapes, which needs iOS 18 and lists of one length",
    cure="Target iOS 18, and give each of these inputs one shape for each case.",
    source=citations.FLEXIBLE_INPUTS,
)
def load_enumerated_inputs(subject: Subject) -> Iterator[Hit]:
    counts = list(_enumerated_inputs(subject.signature).items())
    version = subject.package.description.specification_version
    for name, count in counts[1:]:
        if version < _IOS_18:
            yield Hit(name, f"specification version {version}", "version 9 or later")
        elif count != counts[0][1]:
            yield Hit(name, f"{count} shapes", f"{counts[0][1]}, as {counts[0][0]} has")


@rule(
    "note",
    "the listed shapes of several inputs pair up by index, not in every combination",
    cure="Call with the same entry of each list. To allow a combination, list it.",
    source=citations.coremltools_issue(2271),
)
def load_enumerated_pairing(subject: Subject) -> Iterator[Hit]:
    names = list(_enumerated_inputs(subject.signature))
    for name in names[1:]:
        yield Hit(name, f"{name} goes with {names[0]}")


@rule(
    "warning",
    "one input lists shapes and another has a range, which aborts the load",
    cure="Use listed shapes for all flexible inputs, or ranges for all.",
    source=citations.coremltools_issue(2548),  # for Core ML's message, which states the rule
)
def load_mixed_shapes(subject: Subject) -> Iterator[Hit]:
    if listed := list(_enumerated_inputs(subject.signature)):
        for name in range_inputs(subject.signature):
            yield Hit(name, f"a range beside the shapes of {listed[0]}")


@rule(
    "warning",
    "a linear op computes on int32, which has failed to load with error -14",
    cure="Cast both operands to floating point before the product.",
    source=citations.coremltools_issue(2575),
)
def load_int32_linear(subject: Subject) -> Iterator[Hit]:
    for op in subject.ops:
        if op.type == "linear" and subject.type(op.inputs["x"][0]).dtype == "int32":
            yield subject.hit(op, "int32")


@rule(
    "note",  # one report, and the published MOSS-TTS-Nano has this form
    "a function with state has a fixed input beside one with a range, which has aborted the load",
    cure="If it aborts with 'a mixture of enumerated and range shape', fix every input's shape.",
    source=citations.coremltools_issue(2548),
)
def load_fixed_beside_range(subject: Subject) -> Iterator[Hit]:
    if subject.signature.states and (ranged := range_inputs(subject.signature)):
        for name, feature in subject.signature.inputs.items():
            if not feature.ranges and len(feature.enumerated) <= 1:
                yield Hit(name, f"a fixed shape beside the range of {ranged[0]}")


@rule(
    "note",
    "an input's range starts at 0, after which slicing any of its axes has failed at run time",
    cure="Give each RangeDim a lower_bound of at least 1.",
    source=citations.coremltools_issue(2516),
)
def load_empty_range(subject: Subject) -> Iterator[Hit]:
    for name, feature in subject.signature.inputs.items():
        for axis, (low, _) in enumerate(feature.ranges):
            if low == 0:
                yield Hit(name, f"a lower bound of 0 on axis {axis}")


@rule(
    "note",
    "the converter chose this feature's name, so an app may look for another",
    cure="Name every input and output, avoiding leading digits and words such as state and tensor.",
    source=citations.COREMLTOOLS,
)
def load_renamed_feature(subject: Subject) -> Iterator[Hit]:
    signature = subject.signature
    for name in (*signature.inputs, *signature.outputs, *signature.states):
        if re.fullmatch(r"var_\d.*|.+_workaround", name):
            yield Hit(name, name)


@rule(
    "note",
    "an output is the very value written to a state, which has crashed the loader",
    cure="Return what is read back from the state, or a value computed from it.",
    source=f"{citations.COREMLTOOLS}/pull/2713",
)
def load_state_output(subject: Subject) -> Iterator[Hit]:
    returned: dict[Argument, str] = {name: name for name in subject.signature.outputs}
    for op in subject.ops:
        if op.type == "identity" and op.outputs[0].name in returned:
            returned.setdefault(op.inputs["x"][0], op.outputs[0].name)
    for write in (op for op in subject.ops if op.type == "write_state"):
        value = write.inputs["data"][0]
        # torch's `cache[:] = y` puts a slice_update, and perhaps a cast, between the two.
        while value not in returned and (step := subject.producer(value)) and step.type in _CARRIES:
            value = step.inputs[_CARRIES[step.type]][0]
        if value in returned:
            yield Hit(
                returned[value], f"{returned[value]} is written to {write.inputs['input'][0]}"
            )
