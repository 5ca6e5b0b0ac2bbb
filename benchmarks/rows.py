"""What a benchmark is made of: sides do jobs, jobs give measures, and a row compares two."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mlprogram.types import Array


class MissingError(Exception):
    """A peer or a model that this machine lacks. Its rows are reported as not measured."""


@dataclass(frozen=True)
class Sample:
    """One run of a job.

    `measures` has "seconds", and gains "peak_mib" if the job gives none. `output` shows that two
    sides computed the same. `weight_bytes` is how much weight the timed work has to read.
    `setup` says how a peer was built and set.
    """

    measures: dict[str, float]
    output: Array | None = None
    weight_bytes: float | None = None
    setup: str | None = None


Jobs = Mapping[str, Callable[[], Sample]]


@dataclass(frozen=True)
class Side:
    """One process. `prepare(workspace, *arguments)` loads what it needs, and warms it up."""

    label: str
    prepare: Callable[..., Jobs]
    arguments: tuple[Any, ...] = ()

    def job(self, name: str, measure: str = "seconds", *, label: str = "") -> "Figure":
        return Figure(label or self.label, self, name, measure)


@dataclass(frozen=True)
class Figure:
    label: str
    side: Side
    job: str
    measure: str


@dataclass(frozen=True)
class Limit:
    """A fixed figure that stands where a peer would."""

    label: str
    value: float


@dataclass(frozen=True)
class Row:
    """`goal` is the greatest ratio of ours to the peer's that counts as met."""

    name: str
    work: str
    ours: Figure
    peer: Figure | Limit
    goal: float | None
    rounds: int = field(default=5, kw_only=True)

    @property
    def figures(self) -> list[Figure]:
        return [self.ours, self.peer] if isinstance(self.peer, Figure) else [self.ours]
