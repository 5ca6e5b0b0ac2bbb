"""The listed files are the files on disk, and JSON files fit their schemas."""

from collections.abc import Iterator
from pathlib import Path

from bundle_spec import measure, schema
from bundle_spec.manifest import Manifest, path_in
from bundle_spec.textfile import read_json
from mlprogram import Finding


def check(root: Path, manifest: Manifest) -> Iterator[Finding]:
    for relative in sorted(set(measure.list_files(root)) - set(manifest["files"])):
        yield Finding(rule="file-unlisted", where=relative, message="not in the manifest")
    for relative, entry in manifest["files"].items():
        path = path_in(root, relative)
        if not path.is_file():
            yield Finding(rule="file-missing", where=relative, message="listed, but not there")
        elif (digest := measure.sha256(path)) != entry["sha256"]:
            yield Finding(
                rule="file-hash",
                where=relative,
                message="its bytes have changed",
                expected=entry["sha256"],
                found=digest,
            )
        elif "schema" in entry:
            rules = read_json(path_in(root, entry["schema"]))
            for pointer, message, *_ in schema.violations(read_json(path), rules):
                yield Finding(rule="file-schema", where=f"{relative}#{pointer}", message=message)
