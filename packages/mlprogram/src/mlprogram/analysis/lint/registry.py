"""The rule table. A rule is a function that yields a `Hit` for each place that breaks it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from mlprogram.analysis.costs import multiply_adds
from mlprogram.analysis.dataflow import Dataflow, variables
from mlprogram.analysis.lint.chips import GENERATIONS, Limits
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

    def __init__(self, package: Package, function: str, limits: Limits = GENERATIONS[0]) -> None:
        super().__init__(package.function(function))
        self.package = package
        self.limits = limits
        self.signature = package.description.functions[function]

    def hit(self, op: Op, found: str, expected: str | None = None) -> Hit:
        return Hit(self.name_of(op), found, expected, (op,))

    def is_projection(self, op: Op) -> bool:
        """Whether an op multiplies each position by one stored matrix."""
        if op.type == "conv":
            return all(size == 1 for size in self.shape(op, "weight")[2:])
        return op.type == "linear" or (op.type == "matmul" and self.is_constant(op.inputs["y"][0]))

    @cached_property
    def multiply_adds(self) -> dict[Op, int]:
        return multiply_adds(self)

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
