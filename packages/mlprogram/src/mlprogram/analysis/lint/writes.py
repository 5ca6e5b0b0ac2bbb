"""Ways of writing a state that have gone wrong. The reports conflict, so each rule is a note."""

from collections.abc import Iterator

from mlprogram import citations
from mlprogram.analysis.dataflow import RESHAPES
from mlprogram.analysis.lint.registry import Hit, Subject, rule
from mlprogram.reader.program import Op

MAX_STATES = 2

_UPDATES = RESHAPES | {"cast", "slice_update"}  # several updates may share one write
_BLEND = "Check on the device that a second call sees the first one's rows. If it does not,"


@rule(
    "note",
    "a state is updated in place, after which macOS 26 has kept only the newest rows",
    cure=f"{_BLEND} select over the whole tensor and add zeros from fill_like.",
    source=citations.GEMMA_CHAT,
)
def state_in_place_write(subject: Subject) -> Iterator[Hit]:
    for state, op in _updates(subject):
        if op.type in ("slice_update", "select"):
            yield Hit(state, op.type)


@rule(
    "note",
    "slice_update writes a state with no begin_mask, as in Apple's own failing test",
    cure="Give it a stride and all three masks, as the converter does for a torch model.",
    source=citations.COREMLTOOLS,
)
def state_slice_arguments(subject: Subject) -> Iterator[Hit]:
    for state, op in _updates(subject):
        if op.type == "slice_update" and "begin_mask" not in op.inputs:
            yield Hit(state, "no begin_mask")


@rule(
    "note",
    "several rows go to a position given at run time, and a Neural Engine has put them at 0",
    cure="Check on the device that a second block lands after the first. If it does not, place "
    "the rows with a one-hot product, and select.",
    source=citations.ANEMLL_QWEN,
)
def state_block_write(subject: Subject) -> Iterator[Hit]:
    for state, op in _updates(subject):
        if op.type == "slice_update" and not subject.is_constant(op.inputs["begin"][0]):
            whole, squeezed = subject.shape(op, "x"), subject.value(op, "squeeze_mask")
            kept = [
                size for axis, size in enumerate(whole) if squeezed is None or not squeezed[axis]
            ]
            for rows, size in zip(subject.shape(op, "update"), kept, strict=False):
                if rows not in (1, size):
                    yield Hit(state, f"{rows or 'any number of'} rows")


@rule(
    "note",
    "nothing reads a state after it is written, which has failed to load on macOS 27",
    cure="Compute from the state as it is read back, and not from the value that was written.",
    source=citations.GEMMA_CHAT,
)
def state_unread_write(subject: Subject) -> Iterator[Hit]:
    unread: dict[str, None] = {}
    for op in subject.ops:
        if op.type == "write_state":
            unread[str(op.inputs["input"][0])] = None
        elif op.type == "read_state":
            name = op.outputs[0].name
            if subject.readers.get(name) or name in subject.function.body.outputs:
                unread.pop(str(op.inputs["input"][0]), None)
    return (Hit(state, f"the last write to {state}") for state in unread)


@rule(
    "note",
    "a function has more than two states, which has given wrong results on the CPU too",
    cure="Check several calls in a row on the device. If they drift, stack the states into two.",
    source=citations.COREML_LLM,
)
def state_count(subject: Subject) -> Iterator[Hit]:
    if (count := len(subject.signature.states)) > MAX_STATES:
        yield Hit(None, f"{count} states", f"at most {MAX_STATES}")


def _updates(subject: Subject) -> Iterator[tuple[str, Op]]:
    """Each state that is written with an op's result, where that op took the state itself."""
    for write in (op for op in subject.ops if op.type == "write_state"):
        state, op = write.inputs["input"], subject.origin(write.inputs["data"][0])
        if op is not None:
            sources = (subject.origin(each[0], _UPDATES) for each in op.inputs.values())
            if any(s and s.type == "read_state" and s.inputs["input"] == state for s in sources):
                yield str(state[0]), op
