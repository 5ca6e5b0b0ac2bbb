"""The variant `app`, which has only what an app needs, and how it follows the bundle's files."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from bundle_spec.spec.manifest import (
    Graph,
    Manifest,
    Variant,
    data_files,
    is_under,
    license_files,
    lineage,
    model_folder,
    probe_files,
    source_of,
)

APP = "app"

# By this, `init` knows the variant for its own. One with another description is left alone.
_DESCRIPTION = "Each model in one format, and the files that an app may read."
# Not pictures or recordings, which an app may well need.
_NEVER_READ = (".md", ".html", ".pdf", ".py", ".ipynb", ".whl")


@contextmanager
def offering_app(manifest: Manifest) -> Iterator[None]:
    """Around a new listing of the files: give a bundle that has no variant one, or renew that.

    Meanwhile the variant is away. Else a folder whose other files were deleted would pass for a
    copy of it, and those files would stay listed. A path that a person took out stays out.
    """
    variants = manifest.get("variants", {})
    is_ours = APP in variants and variants[APP].get("description") == _DESCRIPTION
    if variants and not is_ours:
        yield
        return
    known = set(manifest["files"]) if is_ours else set()
    earlier = set(variants.pop(APP)["paths"]) if is_ours else set()
    left_out = {
        name for name, graph in manifest["graphs"].items() if is_ours and not _has(earlier, graph)
    }
    yield
    files = manifest["files"]
    paths = earlier & {each for path in files for each in lineage(path)}
    for name, graph in manifest["graphs"].items():
        formats = graph["formats"]
        if name not in left_out and not _has(paths, graph):
            required = [formats[f] for f in manifest.get("required_formats", []) if f in formats]
            paths.update(required or [formats.get("mlmodelc") or source_of(graph)])
    paths |= _may_be_read(manifest, files.keys() - known)
    variant = Variant(description=_DESCRIPTION, paths=sorted(paths))
    manifest.setdefault("variants", {})[APP] = variant


def _has(paths: Collection[str], graph: Graph) -> bool:
    return any(is_under(path, paths) for path in graph["formats"].values())


def _may_be_read(manifest: Manifest, paths: Collection[str]) -> set[str]:
    unread = {*manifest.get("unread", []), *probe_files(manifest), *license_files(manifest)}
    unread |= {path for path in paths if manifest["files"][path].get("measurement")}
    unread -= data_files(manifest)  # a runtime opens whatever is declared
    return {
        path
        for path in paths
        if not (model_folder(path) or is_under(path, unread) or path.lower().endswith(_NEVER_READ))
    }


def follow_indexes(manifest: Manifest) -> None:
    """`app` has the folder that one of its files lists, such as voices, unless that is empty."""
    paths = manifest["variants"][APP]["paths"] if APP in manifest.get("variants", {}) else []
    for index in manifest.get("indexes", []):
        folder = index["folder"]
        if not any(is_under(path, {folder}) for path in manifest["files"]):
            paths[:] = [path for path in paths if not is_under(path, {folder})]
        elif is_under(index["file"], paths) and not is_under(folder, paths):
            paths.append(folder)
