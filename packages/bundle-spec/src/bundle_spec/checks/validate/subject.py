"""The folder being validated: which files it has, and which of them can be read."""

import os
import stat
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from bundle_spec.spec.files import is_saved_page, list_files
from bundle_spec.spec.manifest import (
    MANIFEST,
    Manifest,
    fold,
    is_under,
    lineage,
    model_folder,
    tokenizer_folders,
)
from bundle_spec.spec.privacy import why_private_by_name
from bundle_spec.spec.rules import broken
from bundle_spec.spec.schema import Violation, faults_of, to_pointer
from bundle_spec.spec.tokenizers import read_tokens
from bundle_spec.spec.variants import identify
from bundle_spec.strict_json import read_json
from mlprogram import Finding
from mlprogram.internal import LFS_POINTER


class Subject:
    """Checks open only what is `readable`, so no path in a manifest can lead them elsewhere.

    `present` are the bundle's files on disk, and `others` a person's, which are not checked.
    """

    def __init__(self, root: Path, manifest: Manifest) -> None:
        self.root = root
        self.manifest = manifest
        self.present, self.others = _split_files(root, manifest)
        self.unusable = [fault for path in self.present for fault in _why_unusable(root, path)]
        self.readable = set(self.present) - {fault.where for fault in self.unusable}
        self._id_ranges: dict[str, tuple[int, int]] = {}
        self._schemas: dict[str, tuple[Any, list[Violation]]] = {}

    @cached_property
    def listed(self) -> set[str]:
        """Every listed file, and every folder that has one."""
        return {each for path in self.manifest["files"] for each in lineage(path)}

    @cached_property
    def variant_copy(self) -> tuple[list[str], set[str]]:
        """The variants that this folder is a copy of, and the files that it should have."""
        return identify(self.manifest, set(self.present))

    def json(self, relative: str) -> Any:
        return read_json(self.root / relative)

    def schema(self, relative: str) -> tuple[Any, list[Violation]]:
        """A schema and its faults. Cached, since every schema in its folder needs it too."""
        if relative not in self._schemas:
            rules = self.json(relative)
            self._schemas[relative] = rules, list(faults_of(rules))
        return self._schemas[relative]

    def id_range(self, relative: str) -> tuple[int, int]:
        """A tokenizer's least and greatest id."""
        if relative not in self._id_ranges:
            declared = self.manifest.get("tokenizers", {}).get(relative)
            ids = read_tokens(self.root / relative, declared["format"] if declared else None)
            self._id_ranges[relative] = min(ids.values()), max(ids.values())
        return self._id_ranges[relative]

    def explain(self, error: Exception, relative: str) -> str:
        """An error's message, less the path that its finding already gives."""
        message = str(error).removeprefix(str(self.root / relative)).lstrip(",:/ ")
        return message.replace(f"{self.root}{os.sep}", "")


def _split_files(root: Path, manifest: Manifest) -> tuple[list[str], list[str]]:
    """The bundle's files on disk, and a person's own.

    An unlisted file counts as the bundle's if it is in a model or beside a tokenizer. A runtime
    would read it there, so the folder would not behave as its upload does.
    """
    files = manifest["files"] if isinstance(manifest.get("files"), dict) else {}
    taken = {fold(each) for path in files for each in lineage(path)}
    read = {model_folder(path) or path for path in files}
    if isinstance(manifest.get("tokenizers"), dict):
        read |= tokenizer_folders(manifest)
    present, others = list[str](), list[str]()
    for path in list_files(root, files):
        is_read = is_under(path, read) and not why_private_by_name(path)
        if fold(path) in taken or is_read:
            present.append(path)
        else:
            others.append(path)
    return present, others


def at(*keys: str | int) -> str:
    """A place in the manifest."""
    return f"{MANIFEST}#{to_pointer(*keys)}"


def dangling(where: str, what: str) -> Finding:
    return broken(
        "manifest-reference", where, f"there is no {what}", expected=what, found="nothing"
    )


def _why_unusable(root: Path, relative: str) -> Iterator[Finding]:
    """A finding for a link, a device, an LFS pointer, a saved web page or an unreadable file."""
    path = root / relative
    try:
        status = path.lstat()
        if stat.S_ISLNK(status.st_mode):
            found = f"a link to {path.readlink()}"
            yield broken("file-symlink", relative, expected="a real file", found=found)
        elif not stat.S_ISREG(status.st_mode):
            yield broken("file-unreadable", relative, expected="a file", found="a pipe or a device")
        else:
            with path.open("rb") as file:
                if file.read(len(LFS_POINTER)) == LFS_POINTER:
                    found = f"a pointer of {status.st_size} bytes"
                    yield broken("file-lfs-pointer", relative, expected="the file", found=found)
            if is_saved_page(root, relative):
                found = f"a page of {status.st_size:,} bytes"
                yield broken("file-web-page", relative, expected="the file", found=found)
    except OSError as error:
        yield broken("file-unreadable", relative, expected="a file", found=error.strerror)
