"""One side of a comparison: a manifest, and a way to read the files that it lists."""

from collections.abc import Iterable, Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bundle_spec.errors import BundleError, FileError
from bundle_spec.hub.remote import Remote
from bundle_spec.spec.files import hash_file, is_listable, list_files, measure_files
from bundle_spec.spec.manifest import (
    MANIFEST,
    File,
    Manifest,
    is_inside,
    is_under,
    new_manifest,
    path_in,
    read_manifest,
)
from bundle_spec.spec.models import describe
from bundle_spec.spec.privacy import Privacy, why_private_by_name
from bundle_spec.strict_json import read_json
from bundle_spec.writing.init import remeasure
from bundle_spec.writing.survey import Fetch, survey
from mlprogram.internal import is_compiled


@dataclass(frozen=True)
class Snapshot:
    manifest: Manifest
    fetch: Fetch
    declared: bool = True  # else the manifest was made up from the files
    unread: Set[str] = frozenset()  # models and arrays that could not be read

    def private(self, paths: Iterable[str]) -> set[str]:
        """For a folder: those of `paths` that it does not list, since they look private."""
        privacy, files = Privacy(self.fetch(MANIFEST).parent), self.manifest["files"]
        unlisted = (path for path in paths if path not in files and is_inside(path))
        # A file that is gone from the folder counts as removed, even if `.gitignore` names it.
        return {
            path
            for path in unlisted
            if why_private_by_name(path)
            or (self.fetch(path).exists() and privacy.why_private(path))
        }

    def manifest_file(self) -> File | None:
        if not self.declared:
            return None
        return measure_files(self.fetch(MANIFEST).parent, [MANIFEST])[MANIFEST]


def of_folder(root: Path) -> Snapshot:
    """The folder as it is, even if its manifest has fallen behind."""
    declared = (root / MANIFEST).exists()
    manifest = read_manifest(root) if declared else new_manifest(root.name, "0.0.0")
    listed = [path for path in list_files(root, manifest["files"]) if path in manifest["files"]]
    present = listed if declared else Privacy(root).publishable()
    remeasure(root, manifest, present)

    def fetch(relative: str) -> Path:
        return path_in(root, relative)

    unread = {path for path, _ in survey(manifest, present, fetch)}
    return Snapshot(manifest, fetch, declared, unread)


def of_model(model: Path, name: str) -> Snapshot:
    """One model, as if it lay alone in a folder and had that name."""

    def fetch(relative: str) -> Path:
        return model / relative.partition("/")[2]

    describe(model)  # with nothing else to compare, one that cannot be read is bad input
    manifest = new_manifest(model.stem, "0.0.0")
    files = measure_files(model, list_files(model))
    manifest["files"] = {f"{name}/{path}": entry for path, entry in files.items()}
    survey(manifest, list(manifest["files"]), fetch)
    return Snapshot(manifest, fetch, declared=False)


def name_of(model: Path) -> str:
    return (
        model.name if is_compiled(model) else f"{model.name.removesuffix('.mlpackage')}.mlpackage"
    )


class HubCommit:
    """A commit whose files are fetched into `scratch` when asked for. Weights never are."""

    def __init__(self, remote: Remote, commit: str, scratch: Path) -> None:
        self.commit = commit
        self.files = remote.files(commit)
        self._remote = remote
        self._scratch = scratch

    def fetch(self, relative: str) -> Path:
        inside = (p for p in self.files if is_under(p, {relative}) and "/weights/" not in p)
        for path in [relative] if relative in self.files else inside:
            self._remote.download(self.commit, path, self.files[path], path_in(self._scratch, path))
        return path_in(self._scratch, relative)

    def version(self) -> object:
        with suppress(FileError, LookupError, TypeError):
            return read_json(self.fetch(MANIFEST))["version"]
        return None

    def snapshot(self) -> Snapshot:
        if MANIFEST in self.files:
            try:
                return Snapshot(read_manifest(self.fetch(MANIFEST).parent), self.fetch)
            except (BundleError, FileError) as error:
                message = str(error).replace(str(self._scratch), self._remote.repository)
                raise type(error)(message) from error
        manifest = new_manifest(self._remote.repository, "0.0.0")
        for path in filter(is_listable, self.files):
            file = self.files[path]
            sha256 = file.digest if file.has_sha256 else hash_file(self.fetch(path))
            manifest["files"][path] = File(size=file.size, sha256=sha256)
        unread = {path for path, _ in survey(manifest, list(manifest["files"]), self.fetch)}
        return Snapshot(manifest, self.fetch, declared=False, unread=unread)
