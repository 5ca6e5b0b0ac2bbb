"""Commands about how a bundle fares on a device."""

import logging
import math
import platform as host
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated

import typer

import bundle_spec
import mlprogram
from bundle_spec import console
from bundle_spec.cli.contract import TargetArgument
from bundle_spec.console import ComputeUnitsOption, JsonOption
from bundle_spec.spec.manifest import Compiler, Platform
from mlprogram import Finding
from mlprogram.types import Chip

if TYPE_CHECKING:
    from bundle_spec.checks.placement import PlacedFunction

commands = typer.Typer()
_log = logging.getLogger(__name__)

_DEVICES = {"neural_engine": "Neural Engine", "gpu": "GPU", "cpu": "CPU"}
_COSTLIEST = 3


@commands.command()
def lint(
    bundle: TargetArgument,
    neural_engine: Annotated[
        bool,
        typer.Option(
            "--neural-engine",
            help="Apply the Neural Engine's rules to every graph, not only those meant for it.",
        ),
    ] = False,
    chip: Annotated[
        Chip | None,
        typer.Option(
            help="Whose Neural Engine's limits to apply. Default: the strictest, an M1's."
        ),
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Look for known reasons why a graph would fail on a device."""
    from bundle_spec.checks.lint import assess_graphs

    assessments = assess_graphs(bundle, neural_engine=neural_engine, chip=chip)
    findings = [finding for each in assessments.values() for finding in each.findings]
    counts = Counter("waived" if finding.waived else finding.severity for finding in findings)
    passed = not counts["error"] and not (strict and counts["warning"])
    if as_json:
        graphs = {name: each.functions for name, each in assessments.items()}
        console.print_json({"passed": passed, "findings": findings, "graphs": graphs})
    else:
        console.print_findings(findings)
        _print_eligibility(assessments)
        tally = [_plural(counts[kind], kind) for kind in ("error", "warning", "note")]
        tally += [f"{counts['waived']} waived"] if counts["waived"] else []
        print(console.printable(f"{bundle}: {', '.join(tally)}"))
    others = [name for name, each in assessments.items() if not each.functions]
    if others and not neural_engine:
        _log.info("Not checked for the Neural Engine: %s. Add --neural-engine.", ", ".join(others))
    console.finish(passed)


@commands.command("compile")
def compile_(
    bundle: Annotated[str, typer.Argument(metavar="BUNDLE", help="A bundle's folder.")],
    platform: Annotated[Platform, typer.Option(help="The system to compile for.")] = "ios",
    deployment_target: Annotated[
        str | None,
        typer.Option(metavar="VERSION", help="Such as 18.0. Default: the bundle's minimum OS."),
    ] = None,
    compiler: Annotated[
        Compiler,
        typer.Option(help="auto is Apple's on a Mac, which needs Xcode, and elsewhere portable."),
    ] = "auto",
    as_json: JsonOption = False,
) -> None:
    """Add a .mlmodelc for each package."""
    compiled = bundle_spec.compile_bundle(
        bundle, platform=platform, deployment_target=deployment_target, compiler=compiler
    )
    if as_json:
        console.print_json({"compiled": compiled})
    else:
        print(*map(console.printable, compiled), sep="\n")


@commands.command()
def placement(
    bundle: TargetArgument,
    compute_units: ComputeUnitsOption = None,
    min_ane_share: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE",
            help="From 0 to 1. Fail if a function that may use the Neural Engine has less of its "
            "cost there.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show where this Mac would run each graph. Needs macOS."""
    from bundle_spec.checks.placement import place

    if min_ane_share is not None and not 0 <= min_ane_share <= 1:
        raise mlprogram.InputError(
            f"--min-ane-share: expected a share from 0 to 1, such as 0.9; found {min_ane_share:g}."
        )
    functions = place(bundle, compute_units=compute_units)
    findings = _below(functions, min_ane_share) if min_ane_share else []
    system = f"macOS {host.mac_ver()[0]} on {host.machine()}"
    if as_json:
        result = {"passed": not findings, "system": system, "findings": findings}
        console.print_json({**result, "functions": functions})
    else:
        header = ("graph", "function", "compute units", *_DEVICES.values(), "costliest elsewhere")
        console.print_table(header, map(_placement_row, functions))
        print(f"Shares of Core ML's estimated cost, for {system}. Another device may differ.")
        console.print_findings(findings)
    console.finish(not findings)


def _print_eligibility(assessments: Mapping[str, "mlprogram.Assessment"]) -> None:
    rows = [
        (
            graph,
            function,
            _percent(eligibility.share),
            "; ".join(
                f"{each.rule} ({_plural(each.ops, 'op')}, {_percent(each.share)})"
                for each in eligibility.obstacles
            )
            or "nothing known prevents it",
        )
        for graph, assessment in assessments.items()
        for function, eligibility in assessment.functions.items()
    ]
    if rows:
        print("\nMultiply-adds with no known obstacle on the Neural Engine:")
        console.print_table(("graph", "function", "share", "obstacles"), rows)
        print()


def _below(functions: list["PlacedFunction"], least: float) -> list[Finding]:
    """A graph that is meant for the GPU is not held to the bar, unless no graph could meet it."""
    held = [each for each in functions if each.may_use_neural_engine] or functions
    shares = ((each, each.placement.shares.get("neural_engine")) for each in held)
    return [
        Finding(
            rule="placement-share",
            where=f"{each.graph}:{each.function}",
            message="too little of its cost is on the Neural Engine",
            expected=f"at least {_percent(least)}",
            found="no estimate from Core ML" if share is None else _percent(share),
            cure="`coreml-bundle lint --neural-engine` names the known obstacles.",
        )
        for each, share in shares
        if share is None or share < least - 1e-9
    ]


def _placement_row(each: "PlacedFunction") -> tuple[str, ...]:
    shares = each.placement.shares
    meant = {"cpuOnly": "cpu", "cpuAndGPU": "gpu"}.get(each.compute_units, "neural_engine")
    elsewhere: dict[str, float] = defaultdict(float)
    for op in each.placement.ops:
        if op.device != meant and op.share:
            elsewhere[op.type] += op.share
    costliest = sorted(elsewhere, key=lambda type: -elsewhere[type])[:_COSTLIEST]
    return (
        each.graph,
        each.function,
        each.compute_units,
        *(_percent(shares[device]) if shares else "?" for device in _DEVICES),
        ", ".join(f"{type} {_percent(elsewhere[type])}" for type in costliest),
    )


def _percent(share: float) -> str:
    """Rounded down, so that 100% means all of it."""
    return f"{math.floor(share * 1000 + 1e-6) / 10:.1f}%"


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
