"""The command that runs a bundle's probes."""

from pathlib import Path
from typing import Annotated

import typer

import bundle_spec
import mlprogram
from bundle_spec import console
from bundle_spec.console import BundleArgument, ComputeUnitsOption, EngineOption, JsonOption
from bundle_spec.errors import BundleError
from bundle_spec.spec.devices import lacking

commands = typer.Typer()

Fp16Option = Annotated[
    bool,
    typer.Option(
        "--fp16/--no-fp16", help="Off a Mac, and with no --engine, run under numpy-fp16 too."
    ),
]
ReportOption = Annotated[
    Path | None, typer.Option(metavar="FILE.html", help="Write an HTML report, in emulated fp16.")
]


@commands.command()
def replay(
    bundle: BundleArgument,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    repeat: Annotated[
        int, typer.Option(min=1, metavar="N", help="Run each probe N times on the same models.")
    ] = 1,
    record: Annotated[
        bool, typer.Option("--record", help="Store the machine and the result in bundle.json.")
    ] = False,
    report: ReportOption = None,
    fp16: Fp16Option = True,
    as_json: JsonOption = False,
) -> None:
    """Run the bundle's recorded calls (probes), and check their results."""
    from bundle_spec.checks.replay import record_run, run_engines
    from bundle_spec.checks.report import write_report

    if record:
        require_recordable(bundle, "--record")
    session = open_session(bundle, engine, compute_units, report)
    outcomes = run_engines(session, repeats=repeat, fp16=fp16)
    comparisons = [row for each in outcomes for row in each.comparisons]
    findings = [finding for each in outcomes for finding in each.findings]
    if not comparisons and not findings:
        raise BundleError(
            f"{bundle}: it has no probe for the graphs that are here. The model's `verify` "
            "command records them, and `coreml-bundle verify` does for a model of your own."
        )
    runs, faults = [each.run for each in outcomes], outcomes[-1].faults
    passed = all(run["passed"] for run in runs)
    if record:
        record_run(session, *runs)
    if report:
        title = f"Replay of {session.manifest['name']} {session.manifest['version']}"
        write_report(report, title=title, comparisons=comparisons, trace=outcomes[-1].trace)
    if as_json:
        details = {"findings": findings, "faults": faults, "comparisons": comparisons}
        details["warnings"] = outcomes[-1].warnings
        console.print_json({**runs[0], "passed": passed, "runs": runs, **details})
    else:
        console.print_findings([*findings, *faults, *outcomes[-1].warnings])
        for run in runs:
            verdict = "passed" if run["passed"] else "failed"
            where = f"{run['engine']} ({run['chip']}, {run['os']}{lacking(run)})"
            times = f", {repeat} times each" if run["repeats"] > 1 else ""
            print(console.printable(f"{bundle}: the probes {verdict} on {where}{times}"))
    console.finish(passed)


def open_session(
    bundle: str, engine: mlprogram.Engine, units: ComputeUnitsOption, report: Path | None
) -> "bundle_spec.Session":
    is_traced = engine == "numpy-fp16" or (engine == "auto" and report is not None)
    trace = mlprogram.Trace() if is_traced else None
    return bundle_spec.Session(bundle, engine=engine, compute_units=units, trace=trace)


def require_recordable(bundle: str, action: str) -> None:
    """A record speaks for the listed files, so those must be the ones that run."""
    from bundle_spec.hub.locate import is_on_hub

    if is_on_hub(bundle):
        raise BundleError(f"{bundle}: {action} needs a folder. Run `coreml-bundle pull --out DIR`.")
    for finding in bundle_spec.validate(bundle):
        if finding.severity == "error" or finding.rule == "variant-copy":
            raise BundleError(
                f"{bundle}: {action} needs a whole, valid bundle, but found [{finding.rule}] at "
                f"{finding.where}. `coreml-bundle validate` lists every fault."
            )
