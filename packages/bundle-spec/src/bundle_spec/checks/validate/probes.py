"""Each probe can be replayed."""

from collections.abc import Iterator

from bundle_spec.checks.validate.subject import Subject
from bundle_spec.errors import FileError
from bundle_spec.spec.manifest import probe_data
from bundle_spec.spec.probe_calls import probe_faults
from bundle_spec.spec.rules import broken
from mlprogram import Finding


def check_probes(subject: Subject) -> Iterator[Finding]:
    for path in subject.manifest.get("probes", []):
        if path not in subject.readable:
            continue
        try:
            document = subject.json(path)
        except FileError as error:
            yield broken("file-json", path, subject.explain(error, path))
            continue
        data = probe_data(path)
        size = (subject.root / data).stat().st_size if data in subject.readable else 0
        yield from probe_faults(subject.manifest, path, document, size)
