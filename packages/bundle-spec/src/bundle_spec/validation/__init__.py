"""Holds a manifest against its schema and against what is on disk."""

from bundle_spec import schema
from bundle_spec.locate import locate
from bundle_spec.manifest import MANIFEST, read_unchecked
from bundle_spec.validation import dimensions, files, graphs
from mlprogram import Finding
from mlprogram.reader.package import StrPath


def validate(bundle: StrPath) -> list[Finding]:
    """Every fault in a bundle. It is valid if none has the severity "error"."""
    root = locate(bundle)
    manifest = read_unchecked(root)
    findings = [
        Finding(rule="manifest-schema", where=f"{MANIFEST}#{pointer}", message=message)
        for pointer, message, *_ in schema.violations(manifest, schema.builtin("bundle"))
    ]
    if findings:
        return findings
    checks = (files.check, graphs.check, dimensions.check)
    return [finding for check in checks for finding in check(root, manifest)]
