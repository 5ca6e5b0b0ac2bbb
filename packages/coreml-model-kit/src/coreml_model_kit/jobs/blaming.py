"""What a failed `verify` says beyond its figures: the part that is at fault, and the fix."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from bundle_spec.internal import has_non_finite
from bundle_spec.spec import Comparison
from coreml_model_kit.jobs.parity import Bound
from coreml_model_kit.jobs.verify import YOUR_TEXT, Verification
from coreml_model_kit.llm_names import HEAD
from mlprogram import Finding

OTHER_CAUSES = (
    "Check that the checkpoint is the one that it was built from. If it passes with "
    "--engine numpy, run --report to see where fp16 fails."
)
_DEVIATIONS = 3
_ONE_CACHE = {"steps", "prefill"}  # the routes that neither hand over, move nor rewind a cache
_BEYOND_ROUNDING = 3  # times the bound

Part = Literal["head", "layers", "cache", "graph"]
_MESSAGES = {
    "head": "the head is to blame",
    "layers": "the layers are to blame",
    "cache": "the cache is to blame: the same layers are within their bounds by single steps",
    "graph": "the graph or the checkpoint is to blame: compression does not explain this",
}


class Fixes(NamedTuple):
    """What to try, for each part of a language model."""

    head: str
    layers: str
    cache: str


def least_share(share: float, count: int) -> Bound:
    """For a share that should be `share` in the long run, measured on only `count` cases."""
    chance = _DEVIATIONS * math.sqrt(share * (1 - share) / count)
    return Bound(minimum=round(max(share - chance, 0), 3))


def fault_in(part: Part, row: Comparison, fix: str, *figures: str) -> Finding:
    """It quotes `figures`, or else those that break their bounds."""
    values = ((name, row["figures"][name]["value"]) for name in figures or _failed_figures(row))
    return Finding(
        rule=f"verify-{part}",
        where=row["subject"],
        message=_MESSAGES[part],
        found=", ".join(f"{k} {'not finite' if v is None else f'{v:.4g}'}" for k, v in values),
        cure=fix,
    )


def wider_bits(compression: str) -> str:
    """The fix for a graph of a model that has `--bits`, and no calibration."""
    return build_with(f"--bits {16 if compression == 'int8' else 8}")


def wider_calibrated_bits(record: Mapping[str, Any], wider: int | None = None) -> str:
    """The fix for a language model. `record` is its `compression.json`."""
    if record["bits"] == 16:
        return OTHER_CAUSES
    wider = wider or next((bits for bits in (6, 8) if bits > record["bits"]), 16)
    is_own = (record["calibration"] or {}).get("source") == "self"
    return build_with(
        f"--bits {wider}" if is_own else f"--calibration self, or with --bits {wider}"
    )


def build_with(options: str) -> str:
    return f"Build with {options}. If that fails too: {OTHER_CAUSES}"


def blame_language_model(failed: list[Comparison], fixes: Fixes) -> Iterator[Finding]:
    """From the failed rows of the routes, and that of the head alone on upstream's hidden
    states."""
    routes = {row["subject"]: row for row in failed if "mean_kl" in row["figures"]}
    if head := routes.pop(HEAD, None):
        yield fault_in("head", head, fixes.head)
    if not routes:
        return
    worst = max(routes.values(), key=_excess)
    if "layers_kl" in worst["figures"]:  # this model measures its layers without its head
        routes = {subject: row for subject, row in routes.items() if _of_layers(row)}
        if not routes:
            if not head:
                yield fault_in("head", worst, fixes.head)
            return
        worst = max(routes.values(), key=_excess)
    elif head:
        return
    if _ONE_CACHE & routes.keys() or _excess(worst) < _BEYOND_ROUNDING:
        yield fault_in("layers", worst, fixes.layers, *_of_layers(worst))
    else:
        yield fault_in("cache", worst, fixes.cache)


def _of_layers(row: Comparison) -> list[str]:
    return [name for name in _failed_figures(row) if "layers" in name or "hidden" in name]


def _excess(row: Comparison) -> float:
    kl = row["figures"]["mean_kl"]
    return math.inf if kl["value"] is None else kl["value"] / kl["maximum"]


def _failed_figures(row: Comparison) -> list[str]:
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
