"""The command that runs a bundle's probes."""

from pathlib import Path
from typing import Annotated

import typer

import bundle_spec
import mlprogram
from bundle_spec import console
from bundle_spec.console import BundleArgument, ComputeUnitsOption, EngineOption, JsonOption
from bundle_spec.errors import BundleError

commands = typer.Typer()


@commands.command()
def replay(
    bundle: BundleArgument,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    repeat: Annotated[
        int, typer.Option(min=1, metavar="N", help="Run each probe N times on the same models.")
    ] = 1,
    record: Annotated[
        bool, typer.Option("--record", help="Store engine, OS, chip and result in bundle.json.")
    ] = False,
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE.html", help="Write an HTML report, in emulated fp16."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Run the bundle's recorded calls (probes), and check their results."""
    from bundle_spec.checks.replay import record_run, run_probes
    from bundle_spec.checks.report import write_report

    if record:
        _require_recordable(bundle)
    is_traced = engine == "numpy-fp16" or (engine == "auto" and report is not None)
    trace = mlprogram.Trace() if is_traced else None
    session = bundle_spec.Session(bundle, engine=engine, compute_units=compute_units, trace=trace)
    result = run_probes(session, repeats=repeat)
    if not result.comparisons:
        raise BundleError(
            f"{bundle}: it has no probe for the graphs that are here. "
            "The model's `verify` command records them; for a model of your own, write a "
            "bundle_spec.Probe."
        )
    run, faults = result.run, result.faults
    if record:
        record_run(session, run)
    if report:
        title = f"Replay of {session.manifest['name']} {session.manifest['version']}"
        write_report(report, title=title, comparisons=result.comparisons, trace=trace)
    if as_json:
        details = {"findings": result.findings, "faults": faults, "comparisons": result.comparisons}
        console.print_json({**run, **details})
    else:
        console.print_findings([*result.findings, *faults])
        verdict = "passed" if run["passed"] else "failed"
        where = f"{run['engine']} ({run['chip']}, {run['os']})"
        times = f", {repeat} times each" if repeat > 1 else ""
        print(console.printable(f"{bundle}: the probes {verdict} on {where}{times}"))
    console.finish(run["passed"])


def _require_recordable(bundle: str) -> None:
    """A record speaks for the listed files, so those must be the ones that run."""
    from bundle_spec.hub.locate import is_on_hub

    if is_on_hub(bundle):
        raise BundleError(f"{bundle}: --record needs a folder. Run `coreml-bundle pull --out DIR`.")
    for finding in bundle_spec.validate(bundle):
        if finding.severity == "error" or finding.rule == "variant-copy":
            raise BundleError(
                f"{bundle}: --record needs a whole, valid bundle, but found [{finding.rule}] at "
                f"{finding.where}. `coreml-bundle validate` lists every fault."
            )
