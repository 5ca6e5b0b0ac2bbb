"""Regroups a plan, so that each run of ops that have a lowering becomes one call of ONNX Runtime.

The rest stays with the interpreter: views, the other ops, and all that touches a state. So states
are written in place, and rolled back, by the reference's own code, and the runtime reads a layer's
cache where it lies.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from mlprogram import ops
from mlprogram.dtypes import compute_dtype
from mlprogram.engines.numpy.plan import Plan, Step, last_uses
from mlprogram.engines.onnx.encoding import encode
from mlprogram.engines.onnx.graph import Value, node
from mlprogram.engines.onnx.lowering import lower
from mlprogram.engines.onnx.runtime import Session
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

_SMALL = 2**11  # elements that the runtime copies sooner than the interpreter takes a step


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
        values = None if self._is_free_view(step.op) else lower(step, self.value)
        if values is not None:
            self.lowered.append(step)
            self.results.update(zip((each.name for each in step.op.outputs), values, strict=True))
        return values is not None

    def _is_free_view(self, op: Op) -> bool:
        if op.type not in _VIEWS or op.inputs["x"][0] in self.results:
            return False
        shape = op.outputs[0].type.shape
        is_small = shape and None not in shape and math.prod(filter(None, shape)) <= _SMALL
        return not (is_small and self.lowered)

    def interpret(self, step: Step) -> bool:
        """Leave a step to the interpreter. True if it has to run after the lowered ones."""
        reads = {*step.op.reads(), *filter(None, [step.in_place])}
        states = {name for name in reads if name in self.types and self.types[name].kind == "state"}
        # A write waits, so that the lowered steps can read the old value without a copy.
        may_write = bool(states) and step.op.type != "read_state"
        if (may_write and self.lowered) or any(n in self.results or n in self.late for n in reads):
            self.after.append(step)
            self.late.update(states, (each.name for each in step.op.outputs))
            return True
        self.before.append(step)
        return False


def fuse(plan: Plan, function: Function) -> Plan:
    body = function.body
    segments = _partition(plan.steps, _types(function))

    # After a product, NumPy's own threads spin. Two sets of spinning threads slow each other.
    interpreted = {step.op.type for each in segments for step in each.before + each.after}
    spins = interpreted.isdisjoint(("conv", "linear", "matmul"))

    steps: list[Step] = []
    wanted = set(body.outputs)
    for segment in reversed(segments):
        wanted.update(name for step in segment.after for name in step.op.reads())
        call = _call(segment, wanted, function.opset, spins=spins)
        wanted.update(name for step in segment.before + call for name in step.op.reads())
        steps[:0] = segment.before + call + segment.after
    expired = last_uses(body, [step.op for step in steps])
    return replace(plan, steps=tuple(replace(s, expired=tuple(expired[s.op])) for s in steps))


def alone(step: Step, function: Function) -> Step:
    """One step as a call of ONNX Runtime, if it has a lowering."""
    segment = _Segment(_types(function))
    wanted = {output.name for output in step.op.outputs}
    segment.try_to_lower(step)
    return next(iter(_call(segment, wanted, function.opset, spins=False)), step)


def _types(function: Function) -> dict[str, Type]:
    body = function.body
    variables = [*body.inputs, *(output for op in body.ops for output in op.outputs)]
    return {variable.name: variable.type for variable in variables}


def _partition(steps: Iterable[Step], types: Mapping[str, Type]) -> list[_Segment]:
    """A segment ends only when a step to be lowered needs what the interpreter makes of it."""
    segments = [_Segment(types)]
    first_reader: dict[str, int] = {}  # for each result, the earliest segment that could read it
    for step in steps:
        last = len(segments) - 1
        earliest = max((first_reader.get(name, 0) for name in step.op.reads()), default=0)
        # Index arithmetic goes as early as it can. It is what tells one layer from the next.
        is_index = all(output.type.dtype == "int32" for output in step.op.outputs)
        place = earliest if is_index else max(earliest, last)
        target = segments[place] if place <= last else _Segment(types)
        if target.try_to_lower(step):
            segments[place : place + 1] = [target]
        else:
            place = last + segments[last].interpret(step)
        first_reader.update((output.name, place) for output in step.op.outputs)
    return segments


def _call(segment: _Segment, wanted: set[str], opset: int, *, spins: bool) -> list[Step]:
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
        handler=ops.Handler(
            Session(encoded, spins=spins).run, {}, frozenset(), takes_context=False
        ),
        context=ops.Context(op, opset),
        fixed=encoded.weights,
        direct=tuple(encoded.variables.items()),
        variable={},
        blocks=(),
        expired=(),
        in_place=None,
    )
    return [step]
