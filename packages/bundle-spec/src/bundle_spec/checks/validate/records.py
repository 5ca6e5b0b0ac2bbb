"""What a bundle says of itself: its licences, and how it compared with upstream."""

from collections.abc import Iterator

from bundle_spec.checks.validate.subject import Subject, at
from bundle_spec.spec.digests import changed_config, content_digest
from bundle_spec.spec.manifest import MANIFEST
from bundle_spec.spec.rules import broken
from mlprogram import Finding


def check_licenses(subject: Subject) -> Iterator[Finding]:
    files = subject.manifest["files"]
    for index, terms in enumerate(subject.manifest.get("licenses", [])):
        expected = f"the text of {terms['id']}"
        if not terms["files"]:
            where = at("licenses", index, "files")
            yield broken("license-missing", where, expected=expected, found="no file")
        for path in terms["files"]:
            if path not in files or files[path]["size"] == 0:
                found = "an empty file" if path in files else "no listed file"
                yield broken("license-missing", path, expected=expected, found=found)


def check_verification(subject: Subject) -> Iterator[Finding]:
    if (verification := subject.manifest.get("verification")) is None:
        return
    if (digest := content_digest(subject.manifest)) != verification["digest"]:
        where = at("verification", "digest")
        yield broken("verification-stale", where, expected=verification["digest"], found=digest)
        return
    if changed := changed_config(subject.manifest):
        for path in changed:
            what = "it is gone"
            if path == MANIFEST:
                what = "its sidecars, links, buckets or graphs changed"
            elif path in subject.manifest["files"]:
                what = "it changed" if path in verification["config"] else "it was written by hand"
            yield broken("verification-stale", path, f"{what} after the bundle was verified")
        return
    for index, comparison in enumerate(verification["comparisons"]):
        if not comparison["passed"]:
            where = at("verification", "comparisons", index)
            message = f"{comparison['subject']} on {comparison['engine']}"
            yield broken("verification-failed", where, message, expected="passed", found="failed")
