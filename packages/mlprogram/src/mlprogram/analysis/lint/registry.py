"""The rule table. A rule is a function that yields a `Hit` for each place that breaks it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from mlprogram.analysis.costs import multiply_adds
from mlprogram.analysis.dataflow import RESHAPES, Dataflow, variables
from mlprogram.findings import Rule, Severity
from mlprogram.reader.mlpackage.package import Package
from mlprogram.reader.program import Op


@dataclass(frozen=True, slots=True)
class Hit:
    """`tensor` is the name that a waiver gives; None stands for the package.

    `ops` are those at fault. An obstacle with none holds back the whole function.
    """

    tensor: str | None
    found: str
    expected: str | None = None
    ops: Sequence[Op] = ()


class Subject(Dataflow):
    """One function under lint."""

    def __init__(self, package: Package, function: str) -> None:
        super().__init__(package.function(function))
        self.package = package
        self.signature = package.description.functions[function]

    def hit(self, op: Op, found: str, expected: str | None = None) -> Hit:
        tensor = self.public_name(op.outputs[0].name) if op.outputs else op.name
        return Hit(tensor, found, expected, (op,))

    def public_name(self, name: str) -> str:
        """The input or output that a tensor is just a reshape or cast of, or else its own name."""
        return self._features.get(name, name)

    def fp16_ops(self, *types: str) -> Iterator[Op]:
        """The ops of these types whose operand `x` is fp16."""
        ops = (op for op in self.ops if op.type in types)
        return (op for op in ops if self.type(op.inputs["x"][0]).dtype == "float16")

    def is_projection(self, op: Op) -> bool:
        """Whether an op multiplies each position by one stored matrix."""
        if op.type == "conv":
            return all(size == 1 for size in self.shape(op, "weight")[2:])
        return op.type == "linear" or (op.type == "matmul" and self.is_constant(op.inputs["y"][0]))

    @cached_property
    def multiply_adds(self) -> dict[Op, int]:
        return {op: count for op in self.ops if (count := multiply_adds(op, self))}

    @cached_property
    def edge(self) -> set[Op]:
        """Ops that no product comes before, or none after: the CPU can take them in one piece."""
        after: set[Op | None] = set(self.multiply_adds)
        before = set(after)
        for op in self.ops:
            if any(self.producers.get(name) in after for name in variables(op)):
                after.add(op)
        for op in reversed(self.ops):
            if op in before:
                before.update(self.producers[n] for n in variables(op) if n in self.producers)
        return set(self.ops) - (after & before)

    @cached_property
    def _features(self) -> dict[str, str]:
        same = [op for op in self.ops if op.type in RESHAPES or op.type == "cast"]
        names = {name: name for name in self.signature.outputs}
        for op in reversed(same):
            source, result = op.inputs["x"][0], op.outputs[0].name
            if isinstance(source, str) and result in names:
                names.setdefault(source, names[result])
        given = {name: name for name in self.signature.inputs}
        for op in same:
            if isinstance(source := op.inputs["x"][0], str) and source in given:
                given[op.outputs[0].name] = given[source]
        return given | names | {name: name for name in self.signature.inputs}


Finder = Callable[[Subject], Iterator[Hit]]


@dataclass(frozen=True, slots=True)
class Check:
    """An `obstacle` keeps ops off the Neural Engine; other rules are about results or speed."""

    rule: Rule
    find: Finder
    obstacle: bool

    @property
    def is_for_neural_engine(self) -> bool:
        return self.rule.id.startswith("ane-")


CHECKS: dict[str, Check] = {}


def rule(
    severity: Severity, message: str, *, cure: str, source: str, obstacle: bool = False
) -> Callable[[Finder], Finder]:
    """Register a rule. Its id is the function's name with hyphens, so that name never changes."""

    def register(find: Finder) -> Finder:
        id = find.__name__.replace("_", "-")
        if id in CHECKS:
            raise ValueError(f"{id} is registered twice")
        described = Rule(id=id, severity=severity, message=message, cure=cure, source=source)
        CHECKS[id] = Check(described, find, obstacle)
        return find

    return register
