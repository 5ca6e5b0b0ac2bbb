"""What a check has to say about a package or a bundle, and what a run saw of an op."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

Severity = Literal["error", "warning", "note"]

LEAST_HEADROOM = 2
"""Doublings. With fewer left, another input may well push a value over."""


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One broken rule.

    `rule` is a stable id. `where` is a file, a JSON pointer or a tensor, and `layer` the part of
    the network that it lies in. `count` says how many like places or calls this finding stands
    for, and `tensors` names each as a waiver would. `waived` gives the reason if it was set aside.
    """

    rule: str
    severity: Severity = "error"
    where: str
    message: str
    expected: str | None = None
    found: str | None = None
    cure: str | None = None
    source: str | None = None
    count: int = 1
    waived: str | None = None
    layer: str | None = None
    tensors: tuple[str, ...] = ()


def group_repeats(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Those of one published rule together, since they share their fix, in order of the first."""
    groups: dict[object, list[Finding]] = {}
    for index, each in enumerate(findings):
        key = (each.rule, each.message, each.waived) if each.source else index
        groups.setdefault(key, []).append(each)
    return list(groups.values())


@dataclass(frozen=True, kw_only=True)
class Rule:
    """What all findings with one id have in common. `source` is where the rule was published."""

    id: str
    severity: Severity
    message: str
    cure: str
    source: str

    def finding(self, where: str, **details: Any) -> Finding:
        return Finding(
            rule=self.id,
            severity=self.severity,
            where=where,
            message=self.message,
            cure=self.cure,
            source=self.source,
            **details,
        )


@dataclass(frozen=True, kw_only=True)
class Peak:
    """The largest magnitude that one op gave, before rounding, and the `limit` that it must keep.

    `package` is as much of its path as tells it from the trace's other packages.
    """

    package: str
    function: str
    op: str
    type: str
    layer: str | None
    value: float
    limit: float

    @property
    def headroom(self) -> float:
        """How many times the value could double before it overflows; negative if it has."""
        return math.log2(self.limit) - math.log2(self.value) if self.value else math.inf


@dataclass(frozen=True, kw_only=True)
class OpDifference:
    """How far one op of a candidate is from the reference, as a share of the reference's RMS.

    `own_error` is on the reference's inputs, and `accumulated_error` on the candidate's own. Either
    is infinite where one side alone is not finite. `where` is `package:function:op`, `position`
    counts in the order of running, and `weights` has the reference's names for the op's weights.
    """

    where: str
    layer: str | None
    type: str
    position: int
    own_error: float
    accumulated_error: float
    weights: tuple[str, ...] = ()
