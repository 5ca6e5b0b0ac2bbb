"""The lint over a bundle: each graph by its compute units, with its waivers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import mlprogram
from bundle_spec.errors import BundleError
from bundle_spec.hub.locate import locate, require_model
from bundle_spec.paths import user_path
from bundle_spec.spec.files import list_files
from bundle_spec.spec.manifest import (
    MANIFEST,
    File,
    Graph,
    new_manifest,
    path_in,
    read_manifest,
    source_of,
)
from bundle_spec.writing.survey import pair_models
from mlprogram import Assessment, Finding, Waiver
from mlprogram.internal import CHECKS, refuse_broken_link
from mlprogram.types import Chip, StrPath


def lint(
    bundle: StrPath, *, neural_engine: bool = False, chip: Chip | None = None
) -> list[Finding]:
    """What the lint finds in a bundle's graphs, a folder's models, or a single model.

    The Neural Engine's rules apply to graphs whose compute units are `cpuAndNeuralEngine`, and
    with `neural_engine` to all. They are those of `chip`, or by default of the oldest. A finding
    that `bundle.json` waives is kept, with its reason.
    """
    assessments = assess_graphs(bundle, neural_engine=neural_engine, chip=chip).values()
    return [finding for assessment in assessments for finding in assessment.findings]


def assess_graphs(
    bundle: StrPath, *, neural_engine: bool = False, chip: Chip | None = None
) -> dict[str, Assessment]:
    """Each graph's findings, and how much of it has no known obstacle."""
    # With no bundle.json nothing is meant for the Neural Engine, so to name a chip asks for it.
    on_request = neural_engine or chip is not None
    if model := single_model(bundle):
        return {model.stem: mlprogram.assess(model, neural_engine=on_request, chip=chip)}
    root = locate(bundle, undeclared=require_model)
    is_declared = (root / MANIFEST).exists()
    on_request = neural_engine if is_declared else on_request
    graphs = read_manifest(root)["graphs"] if is_declared else _graphs_in(root)
    if graphs and not any(present_model(root, graph) for graph in graphs.values()):
        raise BundleError(f"{bundle}: none of its graphs is here. Run `coreml-bundle validate`.")
    assessments, refusals = {}, []
    for name, graph in graphs.items():
        try:
            assessments[name] = _assess(root, name, graph, on_request, chip)
        except mlprogram.UnsupportedError as error:
            refusals.append(error)
            if is_declared or len(refusals) == len(graphs):
                raise
            # In somebody's folder, one pipeline should not hide the other models.
            assessments[name] = _skipped(source_of(graph), str(error).replace(f"{root}/", ""))
    return assessments


def _graphs_in(root: Path) -> dict[str, Graph]:
    """The graphs that `init` would declare. No file is hashed."""
    require_model(root, files := list_files(root))
    manifest = new_manifest(root.name, "0.0.0")
    manifest["files"] = {path: File(size=0, sha256="") for path in files}
    pair_models(manifest)
    return manifest["graphs"]


def present_model(root: Path, graph: Graph) -> str | None:
    """The path of a graph's package if this copy has it, or else of its compiled model."""
    for relative in filter(None, (source_of(graph), graph["formats"].get("mlmodelc"))):
        refuse_broken_link(path_in(root, relative))
        if path_in(root, relative).exists():
            return relative
    return None


def _skipped(where: str, reason: str) -> Assessment:
    message = f"the graph was not linted: {reason.rstrip('.')}"
    finding = Finding(rule="lint-skipped", severity="warning", where=where, message=message)
    return Assessment(findings=(finding,), functions={})


def single_model(argument: StrPath) -> Path | None:
    """The path, if a command was given one model in the place of a bundle."""
    path = user_path(argument).absolute()
    if (path / MANIFEST).is_file():
        return None
    for each in (path / MANIFEST, path / "Manifest.json"):
        refuse_broken_link(each)
    is_model = path.suffix in (".mlpackage", ".mlmodelc") or (path / "Manifest.json").is_file()
    return path if is_model else None


def _assess(root: Path, name: str, graph: Graph, on_request: bool, chip: Chip | None) -> Assessment:
    pointer = f"{MANIFEST}#/graphs/{name.replace('~', '~0').replace('/', '~1')}"
    if (relative := present_model(root, graph)) is None:
        return _skipped(pointer, "it is not in this copy")
    waivers = [
        Waiver(rule=each["rule"], reason=each["reason"], tensors=each.get("tensors", ()))
        for each in graph.get("waivers", [])
    ]
    neural_engine = on_request or graph["compute_units"] == "cpuAndNeuralEngine"
    package = path_in(root, relative)
    assessment = mlprogram.assess(package, neural_engine=neural_engine, waivers=waivers, chip=chip)
    findings = [
        replace(finding, where=relative + finding.where.removeprefix(package.name))
        for finding in assessment.findings
    ]
    # A waiver that a later chip has no need of still serves the older ones.
    idle = _idle_waivers(pointer, waivers, findings, neural_engine and chip is None)
    return replace(assessment, findings=(*findings, *idle))


def _idle_waivers(
    pointer: str, waivers: Sequence[Waiver], findings: Sequence[Finding], neural_engine: bool
) -> Iterator[Finding]:
    """A waiver that waives nothing is misspelt, or waits to hide a later fault."""
    for index, waiver in enumerate(waivers):
        where = f"{pointer}/waivers/{index}"
        check = CHECKS.get(waiver.rule)
        if check is None:
            yield Finding(
                rule="waiver-unknown",
                severity="warning",
                where=where,
                message="the waiver names no rule of this version of the lint",
                found=waiver.rule,
                cure="Use the id that the lint prints in brackets.",
            )
        elif neural_engine or not check.is_for_neural_engine:
            waived = [each for each in findings if each.rule == waiver.rule and each.waived]
            tensors = {tensor for each in waived for tensor in each.tensors}
            if (spare := [name for name in waiver.tensors if name not in tensors]) or not waived:
                yield Finding(
                    rule="waiver-unused",
                    severity="note",
                    where=where,
                    message=f"{waiver.rule} is waived where it is not broken",
                    found=", ".join(spare) or None,
                    cure="Remove the waiver, or name the tensors that `lint --json` lists.",
                )
