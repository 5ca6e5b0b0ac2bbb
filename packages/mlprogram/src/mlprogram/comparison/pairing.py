"""Which value of one function stands for which value of another form of it.

Names cannot settle this: coremltools renames weights and numbers casts afresh, and one added op
shifts every later number. So two ops pair when they have the same type and read values that are
paired. Constants and names only break ties, and find the way back after a part that differs.
"""

import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from mlprogram.analysis.dataflow import CONVOLUTIONS, Dataflow
from mlprogram.reader.program import Op

_RETYPINGS = frozenset({"cast", "dequantize", "identity", "quantize"})
_PRODUCTS = CONVOLUTIONS | {"linear", "matmul"}
_PRECISION = re.compile(r"_(cast|to)_fp(16|32)")
_LEAST_WEIGHT = 2  # axes


@dataclass(frozen=True, slots=True)
class Twin:
    """The reference's value for one of the candidate's, and the op of each that answers for it."""

    name: str
    reference_op: Op | None
    candidate_op: Op | None


class _Outline:
    """A function without the ops that compression and a change of precision add.

    Those are *adapters*: casts, activation quantisers, and a scale or a bias for each row of a
    product. The value that a run of them starts from is its *root*.
    """

    def __init__(self, flow: Dataflow) -> None:
        self.flow = flow
        body = flow.function.body
        self.roots = {variable.name: variable.name for variable in body.inputs}
        self.adapters: dict[str, list[Op]] = defaultdict(list)
        self.ops: list[Op] = []
        for op in body.ops:
            operands = [name for name in op.reads() if name in self.roots]
            if not op.outputs or not (operands or op.type.startswith("random_")):
                continue  # what is computed from constants is one more constant
            if len(operands) == 1 and self._adapts(op, operands[0]):
                root = self.roots[op.outputs[0].name] = self.roots[operands[0]]
                self.adapters[root].append(op)
            else:
                self.roots.update((output.name, output.name) for output in op.outputs)
                self.ops.append(op)

    def _adapts(self, op: Op, operand: str) -> bool:
        if op.type in _RETYPINGS:
            return True
        source = self.flow.producer(self.roots[operand])
        follows_product = source is not None and source.type in _PRODUCTS
        if op.type not in ("add", "mul") or not follows_product:
            return False
        factor = self.flow.shape(op, "y" if op.inputs["x"] == (operand,) else "x")
        is_by_row = sum(size != 1 for size in factor) == 1
        keeps_shape = op.outputs[0].type.shape == self.flow.type(operand).shape
        return is_by_row and keeps_shape and self._only_reader(operand) is op

    def _only_reader(self, name: str) -> Op | None:
        readers = self.flow.readers.get(name, [])
        return (
            readers[0]
            if len(readers) == 1 and name not in self.flow.function.body.outputs
            else None
        )

    def operands(self, op: Op) -> list[str]:
        return [self.roots[name] for name in op.reads() if name in self.roots]

    def settled(self, root: str) -> str:
        """The value once its adapters are through with it, as other ops read it."""
        name = last = root
        while (op := self._only_reader(name)) in self.adapters[root] and op is not None:
            name = op.outputs[0].name
            if _is_float(self.flow, name) == _is_float(self.flow, root):
                last = name
        return last

    def adapter_kinds(self, root: str) -> list[Hashable]:
        return [(op.type, op.outputs[0].type) for op in self.adapters[root]]

    def constants(self, op: Op) -> set[Hashable]:
        stored = ((name, self.flow.stored(each[0])) for name, each in op.inputs.items() if each)
        return {(name, constant.key) for name, constant in stored if constant}

    def landmarks(self, op: Op) -> list[Hashable]:
        """What could tell an op without its operands: the layer of its weight, or its name."""
        marks: list[Hashable] = []
        if weights(op, self.flow) and (layer := self.flow.layers.get(op)):
            marks.append((op.type, layer))
        name = _PRECISION.sub("", op.outputs[0].name)
        if not re.fullmatch(rf"(.*_)?{re.escape(op.type)}_\d+", name):  # a count shifts
            marks.append(name)
        return [(mark, _shapes(op)) for mark in marks]


def pair_values(reference: Dataflow, candidate: Dataflow) -> dict[str, Twin]:
    """By the candidate's names. A value that the reference has nothing like is left out."""
    first, second = _Outline(reference), _Outline(candidate)
    twins: dict[str, Twin] = {}
    for root, theirs in _pair_roots(first, second).items():
        ops = reference.producer(theirs), candidate.producer(root)
        if first.adapter_kinds(theirs) == second.adapter_kinds(root):
            twins[root] = Twin(theirs, *ops)
            for one, other in zip(first.adapters[theirs], second.adapters[root], strict=True):
                twins[other.outputs[0].name] = Twin(one.outputs[0].name, one, other)
        elif ops[1] is None:  # an input: the op that reads it answers for its adapters
            twins[root] = Twin(theirs, *ops)
        else:
            twins[second.settled(root)] = Twin(first.settled(theirs), *ops)
    for name in set(candidate.function.body.outputs) & set(reference.function.body.outputs):
        if name in first.roots and name in second.roots:
            known = twins.get(name)
            if known is None or known.name != name:
                twins[name] = Twin(name, reference.producer(name), candidate.producer(name))
    return twins


def _pair_roots(first: _Outline, second: _Outline) -> dict[str, str]:
    inputs = {variable.name for variable in first.flow.function.body.inputs}
    roots = {
        each.name: each.name for each in second.flow.function.body.inputs if each.name in inputs
    }
    index: dict[Hashable, list[Op]] = defaultdict(list)
    for op in first.ops:
        operands = first.operands(op)
        for key in (_structure(op, operands), *first.landmarks(op), *_by_operand(op, operands)):
            index[key].append(op)
    taken: set[Op] = set()
    for op in second.ops:
        operands = [roots.get(name, "") for name in second.operands(op)]
        partly = _by_operand(op, operands) if "" in operands else []
        for key in (_structure(op, operands), *second.landmarks(op), *partly):
            if free := [each for each in index.get(key, ()) if each not in taken]:
                taken.add(match := _likeliest(free, first, op, second))
                pairs = zip(op.outputs, match.outputs, strict=True)
                roots.update((ours.name, theirs.name) for ours, theirs in pairs)
                break
    return roots


def _likeliest(choices: list[Op], first: _Outline, op: Op, second: _Outline) -> Op:
    """Of ops that look alike, such as attention's three projections. Else the earliest."""
    if len(choices) == 1:
        return choices[0]
    constants, marks = second.constants(op), second.landmarks(op)

    def likeness(other: Op) -> tuple[int, list[bool]]:
        theirs = first.landmarks(other)
        return len(constants & first.constants(other)), [mark in theirs for mark in marks]

    return max(choices, key=likeness)


def weights(op: Op, flow: Dataflow) -> tuple[str, ...]:
    """The names of the matrices and kernels that an op reads, as coremltools' configs take them."""
    sources = (flow.producer(name) for name in op.reads() if flow.is_constant(name))
    return tuple(
        source.name
        for source in sources
        if source and len(source.outputs[0].type.shape or ()) >= _LEAST_WEIGHT
    )


def _structure(op: Op, operands: list[str]) -> Hashable:
    return op.type, tuple(sorted(operands)), _shapes(op)


def _by_operand(op: Op, operands: list[str]) -> list[Hashable]:
    """Keys for an op of several operands, of which one is enough if the others are unpaired."""
    return [(op.type, name, _shapes(op)) for name in operands if len(operands) > 1]


def _shapes(op: Op) -> Hashable:
    return tuple((output.type.kind, output.type.shape) for output in op.outputs)


def _is_float(flow: Dataflow, name: str) -> bool:
    return flow.type(name).dtype.startswith("float")
