"""What a check has to say about a package or a bundle."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One broken rule.

    `rule` is a stable id. `where` is a file, a JSON pointer or a tensor. `count` says how many
    like places this finding stands for, and `waived` gives the reason if it was set aside.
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
