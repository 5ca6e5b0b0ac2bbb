"""What an app developer needs to know of a bundle, and what each function costs."""

import mlprogram
from bundle_spec.checks.diff import snapshot
from bundle_spec.checks.diff.snapshot import Snapshot
from bundle_spec.checks.lint import single_model
from bundle_spec.hub.locate import locate, require_model
from bundle_spec.spec.files import list_files
from bundle_spec.spec.manifest import MANIFEST, path_in, read_manifest, source_of
from bundle_spec.spec.models import describe
from bundle_spec.spec.variants import variant_files
from mlprogram.types import StrPath


def open_subject(bundle: StrPath) -> Snapshot:
    """A bundle as it is declared. A folder of models, or one model, as `init` would declare it."""
    if model := single_model(bundle):
        return snapshot.of_model(model, snapshot.name_of(model))
    root = locate(bundle, undeclared=require_model)
    if (root / MANIFEST).exists():
        return Snapshot(read_manifest(root), lambda relative: path_in(root, relative))
    require_model(bundle, list_files(root))
    subject = snapshot.of_folder(root)
    for graph in subject.manifest["graphs"].values():
        if source_of(graph) in subject.unread:
            describe(subject.fetch(source_of(graph)))  # says why
    return subject


def downloads(subject: Snapshot, variant: str | None) -> dict[str, int]:
    """The size of each file that an app fetches for a variant, or for the whole bundle."""
    files = subject.manifest["files"]
    paths = files if variant is None else variant_files(subject.manifest, variant)
    sizes = {path: files[path]["size"] for path in sorted(paths)}
    return ({MANIFEST: subject.fetch(MANIFEST).stat().st_size} if subject.declared else {}) | sizes


def costs(subject: Snapshot) -> dict[str, dict[str, mlprogram.Cost]]:
    """By graph and function, for the graphs that are on disk in either format."""
    counted = {}
    for name, graph in subject.manifest["graphs"].items():
        paths = map(subject.fetch, (source_of(graph), *graph["formats"].values()))
        if model := next((path for path in paths if path.is_dir()), None):
            counted[name] = mlprogram.count_cost(model)
    return counted
