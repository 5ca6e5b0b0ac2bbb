"""Repairs what fp16 breaks: measure, rewrite, and measure again until nothing is left to do."""

import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlprogram.analysis.dataflow import Dataflow
from mlprogram.engines import chosen_function, open_function
from mlprogram.errors import InputError
from mlprogram.findings import Finding
from mlprogram.reader.mlpackage.package import Package, path_of
from mlprogram.reader.program import Function, Op
from mlprogram.repair import (
    fp32 as widening,
    judging,
    log_softmax,
    log_sum_exp,
    masked_rows,
    masks,
    norms,
    scaling,
    scores,
    softplus,
)
from mlprogram.repair.draft import Draft, Values, assign_calls
from mlprogram.repair.editing import Change, Edit
from mlprogram.repair.survey import Survey
from mlprogram.types import ModelSource, StrPath
from mlprogram.writer.mlpackage import write_package

# Each sees the values that those before it left. Scores and scales come before norms, since they
# change what a norm is given.
_MEASURED: Sequence[Callable[[Edit, Survey], None]] = (
    masked_rows.rewrite,
    log_sum_exp.rewrite,
    softplus.rewrite,
    scores.rewrite,
    scaling.rewrite,
    norms.rewrite,
)
_MOST_ROUNDS = 8


@dataclass(frozen=True, kw_only=True)
class Repair:
    """The package is written only if it `passed`. Otherwise `findings` has an error that says why.

    `cosines` has each output's least, in fp16, with what it was held to, by `function:output`.
    `neural_engine_shares` has each function's share as the lint counts it, before and after.
    """

    passed: bool
    changes: tuple[Change, ...]
    findings: tuple[Finding, ...]
    cosines: Mapping[str, float]
    neural_engine_shares: Mapping[str, tuple[float, float]]


def fix(
    model: ModelSource,
    inputs: Values | Iterable[Values],
    *,
    out: StrPath,
    outputs: Values | Iterable[Values] | None = None,
    function: str | None = None,
    fp32: bool = False,
    on_call: Callable[[], None] = lambda: None,
) -> Repair:
    """Write a copy of a package to `out`, rewritten so that it has no fp16 fault on `inputs`.

    `inputs` is one call, or several that share a state. The copy is held to `outputs`, one for each
    call, or else to the package's own run in fp32. With `fp32`, an op that no rewrite mends may
    compute in fp32. `on_call` is told each time that the model has run.
    """
    function = chosen_function(model, function)
    package, _ = open_function(path_of(model), function)
    destination = _destination(package, Path(out))
    given = _listed(inputs)
    draft = Draft(package, assign_calls(package, given, function), on_call)
    expected = None if outputs is None else judging.for_each_call(draft, given, _listed(outputs))

    restored = {name: _with_masks_restored(Edit(each)) for name, each in draft.functions.items()}
    draft.apply(masks.rewrite)
    draft.apply(log_softmax.rewrite)
    if draft.changes:
        expected = expected or draft.fp32_outputs(restored)
    expected = expected or draft.fp32_outputs()
    for _ in range(_MOST_ROUNDS):
        changed = [_apply_measured(draft, rewrite) for rewrite in _MEASURED]
        if not any(changed):
            break

    for _ in range(_MOST_ROUNDS if fp32 else 0):
        if not _widen(draft, draft.trace(draft.functions)[0].faults):
            break

    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".fix-") as scratch:
        saved = Path(scratch, destination.name)
        write_package(package, draft.edits, saved)
        verdict = judging.judge(draft, Package(saved), expected, may_leave_engine=fp32)
        if passed := not any(finding.severity == "error" for finding in verdict.findings):
            saved.rename(destination)
    return Repair(
        passed=passed,
        changes=tuple(draft.changes),
        findings=tuple(verdict.findings),
        cosines=verdict.cosines,
        neural_engine_shares=verdict.shares,
    )


def _listed(calls: Values | Iterable[Values]) -> list[Values]:
    return [calls] if isinstance(calls, Mapping) else list(calls)


def _destination(package: Package, out: Path) -> Path:
    if package.compiled:
        raise InputError(f"{package.path}: expected a .mlpackage, found a compiled model.")
    if out.suffix != ".mlpackage":
        raise InputError(f"{out}: expected a name that ends in .mlpackage.")
    if out.resolve().is_relative_to(package.path.resolve()):
        raise InputError(f"{out}: the original is never changed. Choose a path outside it.")
    if out.exists() or out.is_symlink():
        raise InputError(f"{out}: it exists. Remove it, or choose another name.")
    return out


def _with_masks_restored(edit: Edit) -> Function:
    masks.restore(edit)
    return edit.finish()


def _apply_measured(draft: Draft, rewrite: Callable[[Edit, Survey], None]) -> bool:
    return draft.apply(lambda edit: rewrite(edit, draft.survey(edit.function.name)))


def _widen(draft: Draft, faults: Sequence[Finding]) -> bool:
    def rewrite(edit: Edit, survey: Survey) -> None:
        widening.rewrite(edit, survey, _faulty_ops(edit, faults))

    return _apply_measured(draft, rewrite)


def _faulty_ops(flow: Dataflow, faults: Sequence[Finding]) -> list[Op]:
    """Those with the first fault's rule, since the faults of other kinds often follow from it."""
    places = {tuple(f.where.rsplit(":", 2)[1:]) for f in faults if f.rule == faults[0].rule}
    return [op for op in flow.ops if (flow.function.name, flow.name_of(op)) in places]
