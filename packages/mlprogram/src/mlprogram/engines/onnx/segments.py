"""Regroups a plan, so that each run of floating-point ops becomes one call of ONNX Runtime.

The rest stays with the interpreter: index arithmetic, lookups, views, ops with no lowering, and all
that touches a state. So states are written in place, and rolled back, by the reference's own code,
and the runtime reads a layer's cache where it lies.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from mlprogram import ops
from mlprogram.arrays import compute_dtype
from mlprogram.engines.onnx.encoding import encode
from mlprogram.engines.onnx.graph import Value, node
from mlprogram.engines.onnx.lowering import lower
from mlprogram.engines.onnx.runtime import Session
from mlprogram.engines.plan import Plan, Step, last_uses
from mlprogram.reader.program import Function, Op, Type, Variable

_VIEWS = {
    "cast",
    "expand_dims",
    "identity",
    "reshape",
    "slice_by_index",
    "slice_by_size",
    "split",
    "squeeze",
}
"""Free in NumPy, where the runtime would copy: a layer's part of a stacked cache, for one."""


@dataclass
class _Segment:
    """Lowered steps, and the interpreter's steps that must run before and after them."""

    types: Mapping[str, Type]
    before: list[Step] = field(default_factory=list)
    lowered: list[Step] = field(default_factory=list)
    after: list[Step] = field(default_factory=list)
    results: dict[str, Value] = field(default_factory=dict)
    inputs: dict[str, Value] = field(default_factory=dict)
    late: set[str] = field(default_factory=set)  # what `after` computes, and the states it touches

    def value(self, name: str) -> Value:
        if name not in self.results and name not in self.inputs:
            type = self.types[name]
            dtype, shape = compute_dtype(type.dtype), type.shape if type.kind == "tensor" else None
            self.inputs[name] = Value(variable=name, dtype=dtype, shape=shape)
        return self.results.get(name) or self.inputs[name]

    def try_to_lower(self, step: Step) -> bool:
        is_view = step.op.type in _VIEWS and step.op.inputs["x"][0] not in self.results
        values = None if is_view else lower(step, self.value)
        if values is not None:
            self.lowered.append(step)
            self.results.update(zip((each.name for each in step.op.outputs), values, strict=True))
        return values is not None

    def interpret(self, step: Step) -> None:
        reads = {*step.op.reads(), *filter(None, [step.in_place])}
        states = {name for name in reads if name in self.types and self.types[name].kind == "state"}
        # A write waits, so that the lowered steps can read the old value without a copy.
        may_write = bool(states) and step.op.type != "read_state"
        if (may_write and self.lowered) or any(n in self.results or n in self.late for n in reads):
            self.after.append(step)
            self.late.update(states, (each.name for each in step.op.outputs))
        else:
            self.before.append(step)


def fuse(plan: Plan, function: Function) -> Plan:
    body = function.body
    variables = [*body.inputs, *(output for op in body.ops for output in op.outputs)]
    segments = _partition(plan.steps, {variable.name: variable.type for variable in variables})

    steps: list[Step] = []
    wanted = set(body.outputs)
    for segment in reversed(segments):
        wanted.update(name for step in segment.after for name in step.op.reads())
        call = _call(segment, wanted, function.opset)
        wanted.update(name for step in segment.before + call for name in step.op.reads())
        steps[:0] = segment.before + call + segment.after
    expired = last_uses(body, [step.op for step in steps])
    return replace(plan, steps=tuple(replace(s, expired=tuple(expired[s.op])) for s in steps))


def _partition(steps: Iterable[Step], types: Mapping[str, Type]) -> list[_Segment]:
    """A segment ends only when a step to be lowered needs what the interpreter makes of it."""
    segments, not_at_start = [_Segment(types)], set[str]()
    for step in steps:
        current = segments[-1]
        # Index arithmetic goes first. Between two layers it would find the CPU's caches cold.
        if _is_index_arithmetic(step, types) and not_at_start.isdisjoint(step.op.reads()):
            segments[0].before.append(step)
            continue
        target = current if current.late.isdisjoint(step.op.reads()) else _Segment(types)
        if not target.try_to_lower(step):
            current.interpret(step)
        elif target is not current:
            segments.append(target)
        if not (segments[0].before and segments[0].before[-1] is step):
            not_at_start.update(output.name for output in step.op.outputs)
    return segments


def _is_index_arithmetic(step: Step, types: Mapping[str, Type]) -> bool:
    names = types.keys() & {*step.op.reads(), *(output.name for output in step.op.outputs)}
    return all(types[name].dtype == "int32" for name in names)


def _call(segment: _Segment, wanted: set[str], opset: int) -> list[Step]:
    """The step that computes a segment's wanted results, if it has any."""
    outputs: dict[str, Value] = {}
    for name, value in segment.results.items():
        if name in wanted:
            is_own_node = value.op and value not in outputs.values()
            outputs[name] = value if is_own_node else node("Identity", value)
    if not outputs:
        return []
    encoded = encode(list(outputs.values()))
    op = Op(
        type="onnx",
        name=segment.lowered[0].op.name,
        inputs={feed: (name,) for feed, name in encoded.variables.items()},
        outputs=tuple(Variable(name, segment.types[name]) for name in outputs),
    )
    step = Step(
        op=op,
        handler=ops.Handler(Session(encoded).run, {}, frozenset(), takes_context=False),
        context=ops.Context(op, opset),
        fixed=encoded.weights,
        direct=tuple(encoded.variables.items()),
        variable={},
        blocks=(),
        expired=(),
        in_place=None,
    )
    return [step]
