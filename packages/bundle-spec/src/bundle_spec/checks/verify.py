"""Verifies anyone's bundle, on probes that hold the original model's results."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from bundle_spec.checks.recording import Call, record_probe
from bundle_spec.checks.replay import Outcome, Probes, has_non_finite, read_probes, run_engines
from bundle_spec.checks.report import write_report
from bundle_spec.errors import BundleError
from bundle_spec.session import Session
from bundle_spec.spec.digests import is_verified
from bundle_spec.spec.manifest import Comparison, Manifest, fold, probe_data, read_manifest
from bundle_spec.spec.privacy import PRIVATE
from bundle_spec.spec.rules import broken
from bundle_spec.spec.schema import to_pointer
from bundle_spec.writing.draft import Draft
from bundle_spec.writing.probe import Tolerance
from bundle_spec.writing.transaction import edit
from mlprogram import Finding


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """Probes that `passed` leave a bundle unverified while they miss a function."""

    passed: bool
    verified: bool
    probe: str | None
    comparisons: list[Comparison]
    findings: list[Finding]


def verify(
    session: Session,
    calls: Sequence[Call],
    *,
    name: str | None,
    reference: str,
    tolerance: Tolerance,
    fp16: bool,
    publish: bool,
    report: Path | None = None,
) -> Verdict:
    """Run `calls`, and the probes made in this way before. A new probe is kept only if all pass.

    It holds a person's arrays, so it stays out of the manifest unless they `publish` it.
    Probes that a model's own `verify` left do not count: they are a small part of what it compared.
    """
    manifest, existing = session.manifest, read_probes(session)
    probes = {path: each for path, each in existing.items() if "reference" in each[0]}
    new, replaced = None, []
    if calls:
        new = record_probe(
            manifest, calls, name=name, reference=reference, tolerance=tolerance, publish=publish
        )
        replaced = _replaced(new.path, new.document, existing, is_named=name is not None)
        probes = {path: each for path, each in probes.items() if path not in replaced}
        probes[new.path] = new.document, bytes(new.data)
    if not probes:
        raise BundleError(
            f"{session.path}: it has no probe made from your arrays. Give --inputs and --outputs, "
            "or run the `verify` of the command that built it."
        )
    outcomes = run_engines(session, probes, fp16=fp16)
    passed, comparisons = all(each.run["passed"] for each in outcomes), _rows(outcomes, probes)
    gaps = _unchecked(manifest, probes)
    if report:
        title = f"Verification of {manifest['name']} {manifest['version']}"
        write_report(report, title=title, comparisons=comparisons, trace=outcomes[-1].trace)
    # New arrays that fail may be the wrong arrays. Recorded ones that fail speak of the bundle.
    # And so does a NaN, whatever was expected.
    if passed or new is None or has_non_finite(comparisons):
        with edit(session.path) as draft:
            if draft.manifest["files"] != manifest["files"]:
                raise BundleError(f"{session.path}: it changed meanwhile. Verify it again.")
            if new and passed:
                for path in replaced:
                    _remove_probe(draft, path)
                new.write(draft)
            if "links" in manifest:
                draft.manifest["links"] = manifest["links"]
            if not (passed and gaps):
                draft.add_verification(session.digest, comparisons)
    return Verdict(
        passed=passed,
        verified=is_verified(read_manifest(session.path)),
        probe=new.path if new and passed else None,
        comparisons=comparisons,
        findings=[f for each in outcomes for f in (*each.findings, *each.faults, *each.warnings)]
        + gaps,
    )


def _replaced(path: str, new: Any, existing: Probes, *, is_named: bool) -> list[str]:
    """A probe replaces only one of its exact name, and unasked only one with the same calls."""
    name = PurePosixPath(path).name
    namesakes = [other for other in existing if fold(PurePosixPath(other).name) == fold(name)]
    for other in namesakes:
        old = existing[other][0]
        is_same = [_target(c) for c in old["calls"]] == [_target(c) for c in new["calls"]]
        if not other.endswith(name) or "reference" not in old or not (is_named or is_same):
            raise BundleError(f"{other}: it is another probe. Choose another --name.")
    return namesakes


def _remove_probe(draft: Draft, path: str) -> None:
    draft.remove(path)
    draft.remove(probe_data(path))
    if path in draft.manifest.get("probes", []):
        draft.manifest["probes"].remove(path)


def _target(call: Any) -> tuple[str, str]:
    return call["graph"], call.get("function")


def _rows(outcomes: Sequence[Outcome], probes: Probes) -> list[Comparison]:
    """A fault in a state or in the trace fails a run's rows, though their figures hold."""
    rows = []
    for outcome in outcomes:
        is_faulty = not outcome.run["passed"] and all(e["passed"] for e in outcome.comparisons)
        for row in map(Comparison.copy, outcome.comparisons):
            is_private = row["reference"].startswith(PRIVATE)  # and named after a person's file
            row["subject"] += f" ({'a private probe' if is_private else row['reference']})"
            row["reference"] = probes[row["reference"]][0]["reference"]
            row["passed"] &= not is_faulty
            rows.append(row)
    return rows


def _unchecked(manifest: Manifest, probes: Probes) -> list[Finding]:
    """Each function that leads to no compared output, or whose state no call goes on from."""
    compared, kept = set(), set()
    for document, _ in probes.values():
        calls = document["calls"]
        uses = Counter(call.get(key) for call in calls for key in ("state", "state_from"))
        read: set[str] = set()  # the states that a later comparison depends on
        for call in reversed(calls):
            if call["expected"] or call.get("state") in read:
                compared.add(_target(call))
                read |= {call[key] for key in ("state", "state_from") if key in call}
                if "state_from" in call or ("state" in call and uses[call["state"]] > 1):
                    kept.add(_target(call))
    findings = []
    for graph, entry in manifest["graphs"].items():
        for name, function in entry["functions"].items():
            where = f"bundle.json#{to_pointer('graphs', graph, 'functions', name)}"
            if (graph, name) not in compared:
                findings.append(broken("probe-missing", where, f"no probe checks {graph}/{name}"))
            elif function["states"] and (graph, name) not in kept:
                message = f"{graph}/{name} keeps state, and no probe makes a second call on it"
                findings.append(broken("probe-missing", where, message))
    return findings
