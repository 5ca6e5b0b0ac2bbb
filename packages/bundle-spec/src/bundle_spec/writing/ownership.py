"""Tells which files a tool may replace or remove.

Those are the files that a tool wrote for this same bundle, and that nobody has changed since.
`keeping` preserves the rest.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from bundle_spec.errors import FileError
from bundle_spec.spec.digests import declared_digest
from bundle_spec.spec.files import hash_file
from bundle_spec.spec.manifest import (
    CHANGELOG,
    MANIFEST,
    Manifest,
    data_files,
    has_hand_marks,
    is_under,
    model_folder,
    probe_files,
    tokenizer_folders,
)
from bundle_spec.spec.privacy import Privacy
from bundle_spec.strict_json import read_json

# What a pull put in a folder, and from where.
RECEIPT = ".cache/coreml-bundle-pull.json"


def read_receipt(root: Path) -> dict[str, Any]:
    with suppress(FileError):
        if isinstance(receipt := read_json(root / RECEIPT), dict):
            return receipt
    return {}


class Ownership:
    """Who wrote each file in a folder, by its manifest and by the hashes of what was `pulled`."""

    def __init__(
        self, root: Path, manifest: Manifest | None, pulled: Mapping[str, str] | None = None
    ) -> None:
        self.root = root
        self.manifest = manifest
        self.files = manifest["files"] if manifest else {}
        self._pulled = read_receipt(root).get("sha256", {}) if pulled is None else pulled
        self._sha256 = cache(self._hash)

    @cached_property
    def published(self) -> set[str]:
        """The listed files, without any that look private."""
        private = Privacy(self.root).listed_but_private(self.manifest) if self.manifest else {}
        return self.files.keys() - private.keys()

    def is_as_pulled(self, path: str) -> bool:
        return path in self._pulled and self._sha256(path) == self._pulled[path]

    def is_by_hand(self, path: str) -> bool:
        """Whether a person wrote or changed the file. Then no tool may replace or remove it."""
        if self.is_as_pulled(path):
            return False
        if (manifest := self.manifest) is None:
            return True
        # Spec 1.0 has no marks. But only a build records `tools`, and only a tool names a schema.
        unbuilt = "tools" not in manifest
        if path == MANIFEST:
            if "declared_digest" in manifest:
                return manifest["declared_digest"] != declared_digest(manifest)
            return unbuilt or has_hand_marks(manifest)
        if (entry := self.files.get(path)) is None or entry["sha256"] != self._sha256(path):
            return True
        if has_hand_marks(manifest) or "by_hand" in entry:
            return entry.get("by_hand", False)
        return "schema" not in entry and (unbuilt or entry.get("added", False))

    def is_superseded(self, path: str) -> bool:
        """Whether a new version of the whole bundle takes the file's place.

        It does not for one that was added, such as a voice, though a tool wrote that too.
        """
        if self.is_by_hand(path):
            return False
        if self.manifest is None or (entry := self.files.get(path)) is None:
            return path == MANIFEST
        if entry.get("added") or (path == CHANGELOG and not self.is_as_pulled(path)):
            return False
        is_certain = has_hand_marks(self.manifest) or "by_hand" in entry or self.is_as_pulled(path)
        # Under spec 1.0, a voice or an edited NOTICE can pass for a built file.
        return is_certain or _is_build_product(self.manifest, path)

    def is_measurement(self, path: str, written: Collection[str]) -> bool:
        """Whether the file has figures or samples of this build, which only a new run gives again.

        Before spec 1.2 they had no mark, so any loose file counts that is not `written` anew.
        """
        if self.manifest is None or (entry := self.files.get(path)) is None:
            return False
        if entry.get("measurement") or self.manifest["spec_version"] not in ("1.0", "1.1"):
            return entry.get("measurement", False)
        folders = tokenizer_folders(self.manifest)
        is_built = _is_build_product(self.manifest, path) or is_under(path, folders)
        is_loose = not (is_built or path in written or path.endswith(".whl"))
        return is_loose and path != CHANGELOG and self.is_superseded(path)

    def _hash(self, path: str) -> str | None:
        file = self.root / path
        return hash_file(file) if file.is_file() and not file.is_symlink() else None


def _is_build_product(manifest: Manifest, path: str) -> bool:
    return (
        model_folder(path) is not None
        or path.startswith("schemas/")
        or path in data_files(manifest)
        or path in probe_files(manifest)
    )
