"""Every rule of `validate`, `replay`, `diff` and `push`. The ids are stable."""

from typing import NamedTuple

from mlprogram import Finding
from mlprogram.internal import Severity


class Rule(NamedTuple):
    broken_when: str
    fix: str | None = None
    severity: Severity = "error"


_INIT = "If the change is meant, run `coreml-bundle init`."
_AGAIN = "Download or build the bundle again."
_RESTORE = f"{_AGAIN} {_INIT}"
_COMPILE = "Run `coreml-bundle compile`."
_VERIFY = "Run the model's `verify` command, or for a model of your own `coreml-bundle verify`."
_CORRECT = "Correct bundle.json, or build the bundle again."

VALIDATE = {
    "manifest-missing": Rule(
        "The folder has no bundle.json, so only its files were checked",
        "Run `coreml-bundle init` to write one.",
        "warning",
    ),
    "manifest-schema": Rule("bundle.json does not fit its schema"),
    "manifest-reference": Rule(
        "bundle.json names a file, graph, function, tensor, axis or dimension that it lacks",
        _CORRECT,
    ),
    "path-outside": Rule("A path leaves the bundle, or names a file that may not be listed"),
    "file-missing": Rule("A listed file is not there", _AGAIN),
    "file-unlisted": Rule(
        "A file in a model or beside a tokenizer is not listed",
        "Remove it, or run `coreml-bundle init`.",
    ),
    "file-not-published": Rule(
        "A file is not listed, so `push` leaves it out",
        "To publish it, run `coreml-bundle init`.",
        "note",
    ),
    "file-private": Rule(
        "A listed file looks private",
        "`push` and `init` take it off the list. To publish it, run `coreml-bundle init --add`.",
        "warning",
    ),
    "file-size": Rule("A file has another size than listed", _RESTORE),
    "file-hash": Rule("A file has another SHA-256 than listed", _RESTORE),
    "file-lfs-pointer": Rule(
        "A Git LFS pointer stands in a file's place", "Run `git lfs pull`, or `coreml-bundle pull`."
    ),
    "file-web-page": Rule("A download saved a web page in a file's place", _AGAIN),
    "file-symlink": Rule(
        "A file or folder is a symbolic link, which Core ML cannot load through",
        "Copy the real file into its place. `coreml-bundle pull` gives real files.",
    ),
    "file-unreadable": Rule("A file cannot be read, or is a pipe or a device"),
    "file-name": Rule(
        "A name on disk differs from the listed one in case or Unicode form",
        "Rename it: iOS tells the two apart.",
    ),
    "file-name-clash": Rule(
        "Two names differ only in case or Unicode form",
        "Rename one: a Mac cannot hold both.",
    ),
    "file-json": Rule("A JSON file cannot be parsed"),
    "file-schema": Rule("A JSON file does not fit the schema that it is listed with"),
    "schema-invalid": Rule("A schema is not JSON Schema 2020-12, or refers outside the bundle"),
    "variant-copy": Rule("The folder holds only some of the bundle's variants", None, "note"),
    "variant-incomplete": Rule("A variant takes only part of a model's folder", _CORRECT),
    "graph-none": Rule("There is no .mlpackage or .mlmodelc"),
    "graph-undeclared": Rule(
        "A .mlpackage or .mlmodelc is in no graph", "Remove it, or run `coreml-bundle init`."
    ),
    "graph-damaged": Rule("A model cannot be read, or a weight lies outside its file"),
    "graph-empty-folder": Rule(
        "A package has an empty folder that Core ML requires, and that an upload would lose",
        "Run `coreml-bundle init`, which puts a file in it.",
    ),
    "graph-unsupported": Rule("A model is not an ML Program"),
    "graph-signature": Rule(
        "A model's functions, inputs, outputs or states are not the declared ones", _RESTORE
    ),
    "minimum-os": Rule("A model needs a later OS than is declared", "Raise minimum_os."),
    "compiled-differs": Rule("A .mlmodelc has another signature than its package", _COMPILE),
    "compiled-program": Rule("A .mlmodelc has another program than its package", _COMPILE),
    "compiled-stale": Rule("A .mlmodelc was compiled from another package", _COMPILE),
    "compiled-by": Rule(
        "bundle.json names another compiler than a .mlmodelc does", _INIT, "warning"
    ),
    "package-missing": Rule(
        "A graph ships only as a .mlmodelc",
        "Ship its .mlpackage too: only that can be compiled again when a new chip needs it.",
        "warning",
    ),
    "format-missing": Rule("A graph lacks a format that the app requires", _COMPILE, "warning"),
    "dimension-differs": Rule("A place does not hold its dimension's value"),
    "bucket-missing": Rule("A bucket's function is not in its graph", _CORRECT),
    "link-mismatch": Rule("A linked input does not accept the output", _CORRECT),
    "state-mismatch": Rule("A state is handed to one of another dtype or shape", _CORRECT),
    "index-differs": Rule(
        "A list in a JSON file does not name exactly the listed files of its folder",
        "Correct the list, then run `coreml-bundle init`.",
    ),
    "sidecar-layout": Rule("A sidecar has another dtype, shape, order or length than declared"),
    "sidecar-scales": Rule("A sidecar does not have one floating-point scale for each index"),
    "sidecar-not-finite": Rule("A sidecar holds NaN or infinity", _AGAIN),
    "tokenizer-damaged": Rule("A tokenizer cannot be read in its declared format"),
    "tokenizer-range": Rule("A token's id is outside the vocabulary"),
    "license-missing": Rule(
        "A licence or notice file is not in the bundle",
        "Add the file, then run `coreml-bundle init`. Until then `push` refuses.",
        "warning",
    ),
    "probe-schema": Rule("A probe does not fit its schema"),
    "probe-call": Rule("A probe makes a call that its graph would refuse", _VERIFY),
    "probe-data": Rule("A probe's array lies outside its data file", _VERIFY),
    "verification-stale": Rule("The files changed after they were verified", _VERIFY, "warning"),
    "verification-failed": Rule("A recorded comparison with upstream failed", None, "warning"),
}

REPLAY = {
    "probe-differs": Rule("An output is further from the original's than the probe allows"),
    "probe-sidecar": Rule(
        "A sidecar's rows, with their scales, are not the input that the probe recorded",
        "Build the bundle again, or pull it again.",
    ),
    "probe-missing": Rule(
        "`verify` has no probe for a function, or none that goes on from its state",
        "Run `coreml-bundle verify` with --inputs and --outputs for it.",
        "warning",
    ),
    "probe-state": Rule(
        "A call left a row of a state unwritten, or changed a row that it should have kept",
        "If only Core ML does this, try other --compute-units.",
    ),
}

DIFF = {
    "file-removed": Rule("A file or a model is removed or renamed"),
    "graph-removed": Rule("A graph's name is gone from bundle.json"),
    "variant-removed": Rule("A variant is gone, or has lost a file"),
    "function-removed": Rule("A function is removed or renamed, or is no longer the default"),
    "feature-removed": Rule("An input, output or state is removed or renamed"),
    "input-required": Rule("A call needs an input or a state that it did not need"),
    "dtype-changed": Rule("An input, output or state has another dtype"),
    "shape-changed": Rule("A fixed shape changed, or a flexible one is narrower"),
    "config-changed": Rule("A key of a JSON file is removed or renamed, or has another type"),
    "tokens-changed": Rule("The map from tokens to ids changed"),
    "sidecar-changed": Rule("A sidecar has another dtype, shape or convention for its scales"),
    "os-raised": Rule("The minimum OS is higher"),
    "not-comparable": Rule("Something changed that cannot be compared"),
    "value-changed": Rule("A value in a file that the app reads changed", None, "note"),
    "setting-changed": Rule("A dimension or a graph's compute units changed", None, "note"),
}

PUSH = {
    "push-stand-in": Rule("The bundle is a stand-in", "Build it from the real checkpoint."),
    "push-partial": Rule("The folder is a copy of one variant", "Pull the whole bundle."),
    "push-license": Rule("A licence text is missing", "Add it, then run `coreml-bundle init`."),
    "push-private": Rule(
        "A model, array, tokenizer or licence of the bundle looks private",
        "Run `coreml-bundle init` to leave it out, or with --add to publish it.",
    ),
    "push-unverified": Rule(
        "No current verification passed", f"{_VERIFY} Or pass --allow-unverified."
    ),
    "push-format": Rule(
        "A required format is missing", f"{_COMPILE} Or pass --allow-missing-formats."
    ),
    "push-replay": Rule(
        "No current replay on Core ML passed, on a machine that has the declared compute units",
        "Run `coreml-bundle replay --record` on a Mac with Apple silicon, not a virtual one, after "
        "compiling there if a graph has no probe. Or pass --allow-no-replay.",
    ),
    "push-breaking": Rule(
        "An app written for the published bundle would break",
        "Publish to a new repository. Or pass --allow-breaking.",
    ),
    "push-version": Rule(
        "The version is already published, with other bytes",
        "Give it a new one with `coreml-bundle init --version`.",
    ),
}

_RULES = VALIDATE | REPLAY | DIFF | PUSH


def broken(
    rule: str,
    where: str,
    message: str | None = None,
    *,
    expected: object = None,
    found: object = None,
) -> Finding:
    """A finding under `rule`. The default message is the rule's own description."""
    broken_when, fix, severity = _RULES[rule]
    return Finding(
        rule=rule,
        severity=severity,
        where=where,
        message=message or broken_when[0].lower() + broken_when[1:],
        expected=None if expected is None else str(expected),
        found=None if found is None else str(found),
        cure=fix,
    )


def is_blocking(finding: Finding) -> bool:
    return finding.severity == "error" and not finding.waived
