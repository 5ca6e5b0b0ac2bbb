"""What a failed `verify` says beyond its figures: the part that is at fault, and the cure."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Literal

from bundle_spec.internal import has_non_finite
from bundle_spec.spec import Comparison
from coreml_model_kit.jobs.parity import Bound
from coreml_model_kit.jobs.verify import YOUR_TEXT, Verification
from mlprogram import Finding

OTHER_CAUSES = (
    "Check that the checkpoint is the one that it was built from. If it passes with "
    "--engine numpy, run --report to see where fp16 fails."
)
_DEVIATIONS = 3

Part = Literal["head", "layers", "graph"]
_MESSAGES = {
    "head": "the head is to blame",
    "layers": "the layers are to blame",
    "graph": "the graph or the checkpoint is to blame: compression does not explain this",
}


def least_share(share: float, count: int) -> Bound:
    """For a share that should be `share` in the long run, measured on only `count` cases."""
    chance = _DEVIATIONS * math.sqrt(share * (1 - share) / count)
    return Bound(minimum=round(max(share - chance, 0), 3))


def fault_in(part: Part, row: Comparison, cure: str, *figures: str) -> Finding:
    """It quotes `figures`, or else those that break their bounds."""
    values = ((name, row["figures"][name]["value"]) for name in figures or failed_figures(row))
    return Finding(
        rule=f"verify-{part}",
        where=row["subject"],
        message=_MESSAGES[part],
        found=", ".join(f"{k} {'not finite' if v is None else f'{v:.4g}'}" for k, v in values),
        cure=cure,
    )


def wider_bits(compression: str) -> str:
    """The cure for a graph of a model that has `--bits`."""
    wider = 16 if compression == "int8" else 8
    return f"Build with --bits {wider}. If that fails too: {OTHER_CAUSES}"


def failed_figures(row: Comparison) -> list[str]:
    return [
        name
        for name, each in row["figures"].items()
        if each["value"] is None
        or not Bound(minimum=each.get("minimum"), maximum=each.get("maximum")).holds(each["value"])
    ]


def with_blame(
    result: Verification, explain: Callable[[list[Comparison]], Iterable[Finding]]
) -> Verification:
    """`explain` is given the comparisons that failed, unless a NaN has already named its op."""
    failed: dict[str, Comparison] = {}
    for row in result.comparisons:
        if not row["passed"]:
            subject = row["subject"].removeprefix(YOUR_TEXT)
            failed.setdefault(subject, {**row, "subject": subject})
    if not failed or has_non_finite(failed.values()):
        return result
    return replace(result, findings=(*result.findings, *explain(list(failed.values()))))
