"""Which part of a language model's bundle made `verify` fail, and which option would cure it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bundle_spec.spec import Comparison
from coreml_model_kit.llm_names import HEAD
from mlprogram import Finding

_ONE_CACHE = {"steps", "prefill"}  # the routes that neither hand over, move nor rewind a cache
_BEYOND_ROUNDING = 3  # times the bound
_OTHER_CAUSES = "Check that --checkpoint is what it was built from, or try other --compute-units."


def blame(comparisons: Sequence[Comparison], record: Mapping[str, Any]) -> Iterator[Finding]:
    """From the rows of the routes, and that of the head alone. `record` is `compression.json`."""
    failed = {
        row["subject"]: row["figures"]
        for row in comparisons
        if not row["passed"] and "mean_kl" in row["figures"]
    }

    def finding(part: str, subject: str, message: str, cure: str) -> Finding:
        kl, same = failed[subject]["mean_kl"], failed[subject]["top1_or_tie"]
        return Finding(
            rule=f"verify-{part}",
            where=subject,
            message=message,
            expected=f"KL at most {kl['maximum']:g}, and {same['minimum']:.0%} of first choices",
            found=f"KL {kl['value']}, and {same['value']:.0%}",
            cure=cure,
        )

    def excess(subject: str) -> float:
        kl = failed[subject]["mean_kl"]
        return float("inf") if kl["value"] is None else kl["value"] / kl["maximum"]

    routes = sorted(failed.keys() - {HEAD}, key=excess, reverse=True)
    if HEAD in failed:
        message = "the head is to blame: it differs even on upstream's own hidden states"
        yield finding("head", HEAD, message, _cure(record, 16))
    elif routes and (_ONE_CACHE & failed.keys() or excess(routes[0]) < _BEYOND_ROUNDING):
        message = "the layers are to blame: the head alone is within its bounds"
        wider = next((bits for bits in (6, 8) if bits > record["bits"]), 16)
        yield finding("layers", routes[0], message, _cure(record, wider))
    elif routes:
        message = "the cache is to blame: the same layers are within their bounds by single steps"
        cure = "Try other --compute-units, or build with --separate or a single --context."
        yield finding("cache", routes[0], message, cure)


def _cure(record: Mapping[str, Any], wider: int) -> str:
    if record["bits"] == 16:
        return _OTHER_CAUSES
    is_own = (record["calibration"] or {}).get("source") == "self"
    calibrate = "" if is_own else "--calibration self, or with "
    return f"Build with {calibrate}--bits {wider}. If that fails too: {_OTHER_CAUSES}"
