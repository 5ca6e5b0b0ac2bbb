"""Known reasons why a package would not load, leave the Neural Engine or give wrong numbers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

from mlprogram.analysis.dataflow import reading
from mlprogram.analysis.lint import arguments, loading, numerics, operations, sizes, states, writes  # noqa: F401
from mlprogram.analysis.lint.chips import limits_of
from mlprogram.analysis.lint.registry import CHECKS, Hit, Subject
from mlprogram.findings import Finding, Severity
from mlprogram.reader.mlpackage.package import Package
from mlprogram.reader.program import Op
from mlprogram.types import Chip, ModelSource

_EXAMPLES = 4


@dataclass(frozen=True, kw_only=True)
class Waiver:
    """Sets a rule aside for the named tensors, or for the whole package if none is named."""

    rule: str
    reason: str
    tensors: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Obstacle:
    """How many ops one rule keeps off the Neural Engine, and their share of the multiply-adds."""

    rule: str
    ops: int
    share: float


@dataclass(frozen=True, kw_only=True)
class Eligibility:
    """`share` of a function's multiply-adds has no known obstacle. That is not a placement.

    Two obstacles can hold back the same op, so their shares may overlap.
    """

    share: float
    obstacles: tuple[Obstacle, ...]


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """`functions` is empty unless the Neural Engine's rules were applied."""

    findings: tuple[Finding, ...]
    functions: Mapping[str, Eligibility]


@dataclass(frozen=True, slots=True)
class _Place:
    function: str
    layer: str | None
    tensor: str | None
    found: str
    expected: str | None


def lint(
    path: ModelSource,
    *,
    neural_engine: bool = False,
    waivers: Sequence[Waiver] = (),
    chip: Chip | None = None,
) -> list[Finding]:
    """The rules that a package or a compiled model breaks, gravest first, with one finding each.

    Those whose ids begin with `ane-` apply only with `neural_engine` or a `chip`, which by default
    is the oldest. A compiled model may lack its weights; a `lint-skipped` finding then names the
    rules that wanted them.
    """
    neural_engine = neural_engine or chip is not None
    return list(assess(path, neural_engine=neural_engine, waivers=waivers, chip=chip).findings)


def assess(
    path: ModelSource,
    *,
    neural_engine: bool = True,
    waivers: Sequence[Waiver] = (),
    chip: Chip | None = None,
) -> Assessment:
    """The lint's findings, and how much of each function has no known obstacle."""
    limits = limits_of(chip)
    package = Package(path, weights="optional")
    checks = [each for each in CHECKS.values() if neural_engine or not each.is_for_neural_engine]
    places: dict[tuple[str, str | None], list[_Place]] = defaultdict(list)
    functions, hindered = {}, set()
    for function in package.description.functions:
        subject = Subject(package, function, limits)
        hits = []
        for check in checks:
            subject.unread = 0
            with reading(package.path, function):
                hits += [(check, hit) for hit in check.find(subject)]
            if subject.unread:
                hindered.add(check.rule.id)
        held: dict[str, set[Op]] = defaultdict(set)
        for check, hit in hits:
            reason = _reason(check.rule.id, hit, waivers)
            layer = subject.layers.get(hit.ops[0]) if hit.ops else None
            place = _Place(function, layer, hit.tensor, hit.found, hit.expected)
            places[check.rule.id, reason].append(place)
            # A waiver cannot move an op. It can say that a limit on the whole does not apply.
            if check.obstacle and (hit.ops or reason is None):
                held[check.rule.id].update(hit.ops or subject.ops)
        if neural_engine:
            functions[function] = _eligibility(subject, held)
    findings = [_finding(package, *key, group) for key, group in places.items()]
    findings += _skipped(package, hindered)
    findings.sort(key=lambda f: (f.waived is not None, get_args(Severity).index(f.severity)))
    return Assessment(findings=tuple(findings), functions=functions)


def _skipped(package: Package, hindered: set[str]) -> Iterator[Finding]:
    lacks = {}
    if package.compiled and not package.compiled.is_described:
        lacks["coremldata.bin"] = "signatures came from the program, and images passed for arrays"
    rules = f"{', '.join(sorted(hindered))} skipped" if hindered else "no rule needed"
    lacks |= {each.name: f"{rules} the values in it" for each in package.absent_weights}
    for file, effect in lacks.items():
        yield Finding(
            rule="lint-skipped",
            severity="warning",
            where=f"{package.path.absolute().name}/{file}",
            message=f"the file is absent, so {effect}",
            cure="Core ML needs it. Download it, or run `git lfs pull`, and lint again.",
        )


def _reason(rule: str, hit: Hit, waivers: Sequence[Waiver]) -> str | None:
    fitting = (w for w in waivers if w.rule == rule and (not w.tensors or hit.tensor in w.tensors))
    return next((waiver.reason for waiver in fitting), None)


def _finding(package: Package, rule: str, reason: str | None, places: list[_Place]) -> Finding:
    first = places[0]
    tensors = tuple(dict.fromkeys(place.tensor for place in places if place.tensor is not None))
    inside = "" if first.tensor is None else f":{first.function}:{first.tensor}"
    return CHECKS[rule].rule.finding(
        f"{package.path.absolute().name}{inside}",
        layer=first.layer,
        expected=_examples(place.expected for place in places),
        found=_examples(place.found for place in places),
        count=len(tensors) or 1,
        tensors=tensors,
        waived=reason,
    )


def _examples(texts: Iterable[str | None]) -> str | None:
    distinct = list(dict.fromkeys(filter(None, texts)))
    if len(distinct) > _EXAMPLES:
        distinct[_EXAMPLES:] = [f"and {len(distinct) - _EXAMPLES} more"]
    return "; ".join(distinct) or None


def _eligibility(subject: Subject, held: Mapping[str, set[Op]]) -> Eligibility:
    # A function with no product at all is weighed by its ops.
    weights = subject.multiply_adds or dict.fromkeys(subject.ops, 1)
    total = sum(weights.values()) or 1

    def share(ops: set[Op]) -> float:
        return sum(weights.get(op, 0) for op in ops) / total

    obstacles = (Obstacle(rule=rule, ops=len(ops), share=share(ops)) for rule, ops in held.items())
    return Eligibility(
        share=1 - share(set().union(*held.values())),
        obstacles=tuple(sorted(obstacles, key=lambda obstacle: -obstacle.share)),
    )
