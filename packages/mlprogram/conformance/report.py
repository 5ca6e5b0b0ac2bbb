"""The results as Markdown: the generated part of docs/reference/ops.md."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from records import Record
from replay import Outcome

from mlprogram import ops

_START, _END = "<!-- conformance: start -->", "<!-- conformance: end -->"


def summary(engine: str, records: Sequence[Record], outcomes: Sequence[Outcome]) -> str:
    compared = {outcome.record.test for outcome in outcomes}
    idle = Counter(_why_idle(record) for record in records if record.test not in compared)
    opsets = sorted({outcome.record.opset for outcome in outcomes}, key=str)
    by_opset = [
        [opset or "set by the test", *_by_precision(o for o in outcomes if o.record.opset == opset)]
        for opset in opsets
    ]
    causes = Counter(outcome.cause for outcome in outcomes if outcome.cause)
    by_cause = [[count, cause, _tests(outcomes, cause)] for cause, count in causes.most_common()]
    eased = sum(outcome.is_eased for outcome in outcomes)
    strict = (sum(outcome.cause is None for outcome in outcomes) - eased) / len(outcomes)
    sections = [
        f"On `{engine}`, **{_score(outcomes)}** comparisons pass. "
        f"They come from {len(compared):,} of the {len(records):,} test runs. "
        f"Of the passes, {eased:,} are fp32 forms that hold fp16 tensors and pass only as fp16 "
        f"values; with those counted as failures the share is {strict:.2%}.",
        _table(["Opset", "fp32 form", "fp16 form", "All"], by_opset),
        "### Failures by cause",
        _table(["Comparisons", "Cause", "Tests"], by_cause),
        "### Test runs that compare nothing",
        _table(["Runs", "Why"], [[f"{count:,}", why] for why, count in idle.most_common()]),
    ]
    return "\n\n".join(sections)


def op_table(outcomes: Sequence[Outcome]) -> str:
    """Every op that the engines have or that a test's package holds."""
    total = Counter(op for outcome in outcomes for op in outcome.ops)
    failed = Counter(op for outcome in outcomes if outcome.cause for op in outcome.ops)
    families = {"read_state": "state", "write_state": "state"} | {
        name: handler.function.__module__.rpartition(".")[2].replace("_", " ")
        for name, handler in ops.HANDLERS.items()
    }
    rows = sorted(
        [families.get(op, "not written"), f"`{op}`", f"{total[op]:,}", f"{failed[op] or ''}"]
        for op in (families.keys() | total.keys()) - {"const"}
    )
    return "### Ops\n\n" + _table(["Family", "Op", "Comparisons", "Failed"], rows)


def write(page: Path, text: str) -> None:
    """Replace what lies between the page's two marks."""
    before, _, rest = page.read_text(encoding="utf-8").partition(_START)
    _, found, after = rest.partition(_END)
    if not found:
        raise SystemExit(f"{page}: expected the marks {_START} and {_END}.")
    page.write_text(f"{before}{_START}\n{text}\n{_END}{after}", encoding="utf-8")


def _why_idle(record: Record) -> str:
    if record.stopped is None:
        return "It checks type or value inference, or an error of the converter. It runs no model."
    if not record.stopped.startswith("Skipped"):
        return "It fails in coremltools, before any prediction."
    if "TensorFlow" in record.stopped:
        return "Its reference is TensorFlow, which is not installed."
    if "rdar" in record.stopped:
        return "Apple skips it, naming a bug report."
    return "Apple skips it: its parameters do not go together, or not at that opset."


def _by_precision(outcomes: Iterable[Outcome]) -> list[str]:
    outcomes = list(outcomes)
    forms = ([o for o in outcomes if o.record.precision == each] for each in ("fp32", "fp16"))
    return [*map(_score, forms), _score(outcomes)]


def _score(outcomes: Sequence[Outcome]) -> str:
    passed = sum(outcome.cause is None for outcome in outcomes)
    return f"{passed:,} of {len(outcomes):,} ({passed / len(outcomes):.2%})" if outcomes else ""


def _tests(outcomes: Sequence[Outcome], cause: str) -> str:
    names = (re.split(r"::|\[", o.record.test)[1] for o in outcomes if o.cause == cause)
    return ", ".join(f"`{name}` {count}" for name, count in Counter(names).most_common())


def _table(header: list[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
