"""The command that verifies a model of one's own."""

import math
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from bundle_spec import console
from bundle_spec.cli.replay import Fp16Option, ReportOption, open_session, require_recordable
from bundle_spec.console import ComputeUnitsOption, EngineOption, JsonOption
from mlprogram import InputError

commands = typer.Typer()

_EACH = "Give it once, or once for each call. Default: the one that takes the inputs."


def _option(metavar: str, help: str, **limits: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, **limits)


@commands.command()
def verify(
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="A folder with a bundle.json.")],
    inputs: Annotated[
        list[Path] | None,
        _option("FILE.npz", "One call's arrays, by name. Repeat it for calls that share a state."),
    ] = None,
    outputs: Annotated[
        list[Path] | None, _option("FILE.npz", "What the original model gave for each --inputs.")
    ] = None,
    graph: Annotated[list[str] | None, _option("NAME", f"The graph to call. {_EACH}")] = None,
    function: Annotated[list[str] | None, _option("NAME", f"Its function. {_EACH}")] = None,
    name: Annotated[
        str | None, _option("TEXT", "The probe's name. Default: that of the first --inputs.")
    ] = None,
    reference: Annotated[
        str, _option("TEXT", "What gave the outputs. It goes on the model card.")
    ] = "the original model",
    min_cosine: Annotated[
        float | None, _option("X", "Default, with no other bound: 0.999.", min=-1, max=1)
    ] = None,
    max_error: Annotated[
        float | None, _option("X", "Default, with no other bound: 5% of the greatest value.", min=0)
    ] = None,
    max_kl: Annotated[float | None, _option("X", "For logits, in nats.", min=0)] = None,
    min_agreement: Annotated[
        float | None,
        _option("X", "For integers: the share that is equal. Default: 1.", min=0, max=1),
    ] = None,
    publish: Annotated[
        bool, typer.Option("--publish", help="Let `push` send these arrays, for others to replay.")
    ] = False,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    fp16: Fp16Option = True,
    report: ReportOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare a model of your own with the original's outputs, and keep them as a probe."""
    from bundle_spec.checks import verify as verifying
    from bundle_spec.checks.recording import Call
    from bundle_spec.writing.probe import Tolerance

    inputs, outputs = inputs or [], outputs or []
    if len(inputs) != len(outputs):
        raise InputError(
            f"--outputs: expected {len(inputs)}, one for each --inputs; found {len(outputs)}."
        )
    targets = (
        _for_each(flag, each, len(inputs))
        for flag, each in (("--graph", graph), ("--function", function))
    )
    calls = [
        Call(inputs=a, outputs=b, graph=c, function=d)
        for a, b, c, d in zip(inputs, outputs, *targets, strict=True)
    ]
    given = {
        "min_cosine": min_cosine,
        "max_error": max_error,
        "max_kl": max_kl,
        "min_agreement": min_agreement,
    }
    bounds = {key: value for key, value in given.items() if value is not None}
    for key in (key for key, value in bounds.items() if not math.isfinite(value)):
        raise InputError(
            f"--{key.replace('_', '-')}: expected a finite number, found {bounds[key]}."
        )
    if not calls and (bounds or name or graph or function or publish):
        raise InputError(
            "A name, a graph, a bound or --publish needs --inputs: a recorded probe has its own."
        )
    if not reference.strip():
        raise InputError("--reference: expected some words, such as 'torch 2.8, fp32'.")

    require_recordable(folder, "verify")
    session = open_session(folder, engine, compute_units, report)
    result = verifying.verify(
        session,
        calls,
        name=name,
        reference=reference,
        tolerance=cast(Tolerance, bounds),
        fp16=fp16,
        publish=publish,
        report=report,
    )
    if as_json:
        console.print_json(result)
    else:
        rows = (
            (
                row["subject"],
                row["engine"],
                key,
                f"{figure['value']:.6g}" if figure["value"] is not None else "not finite",
            )
            for row in result.comparisons
            for key, figure in row["figures"].items()
        )
        console.print_table(("output", "engine", "figure", "worst"), rows)
        console.print_findings(result.findings)
        verdict = "verified" if result.verified else "passed, but not verified yet"
        if not result.passed:
            verdict = "failed, so no probe was kept" if calls else "failed"
        kept = f"; wrote {result.probe}" if result.probe else ""
        if result.probe and not publish:
            kept += ", which `push` leaves out. To replay it on another machine, give --publish"
        print(console.printable(f"{folder}: {verdict}{kept}"))
    # With no new calls, the question is whether the bundle is verified.
    console.finish(result.passed and (result.verified or bool(calls)))


def _for_each(flag: str, names: list[str] | None, count: int) -> list[str | None]:
    if names and len(names) not in (1, count):
        raise InputError(f"{flag}: expected one, or one for each --inputs; found {len(names)}.")
    return [names[index % len(names)] if names else None for index in range(count)]
