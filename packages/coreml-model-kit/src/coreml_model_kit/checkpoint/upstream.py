"""Where checkpoints come from: a folder, the Hub, or a model package's stand-in."""

import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from platformdirs.unix import Unix

from bundle_spec.internal import DEFAULT_BRANCH, explain
from bundle_spec.paths import user_path
from bundle_spec.spec import HUB_MODEL, Manifest, Source, hash_file
from bundle_spec.text_files import read_text
from coreml_model_kit.checkpoint.adapter_config import base_of
from coreml_model_kit.errors import CheckpointError
from coreml_model_kit.scratch import scratch_folder
from mlprogram.types import StrPath

STAND_IN = "stand-in"
LICENSE_FILES = ("README.md", "LICEN[CS]E*", "USE_POLICY*", "NOTICE*")

_HUB_ID = re.compile(rf"({HUB_MODEL})(?:@(.+))?")
_SNAPSHOT = re.compile(r"/models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})$")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder, and what `bundle.json` says of where it came from."""

    folder: Path
    source: Source

    def is_namesake_of(self, other: Source) -> bool:
        """Whether `other` is another folder of this machine with the same name, such as `final`."""
        if "revision" in other or other.get("sha256") in (None, self.source.get("sha256")):
            return False
        return _find_again(other) not in (None, self.folder)


@dataclass(frozen=True, kw_only=True)
class Upstream:
    """One of a model's checkpoints.

    `role` is its key under `sources` in `bundle.json`, and the flag that names another one.
    `files` are glob patterns for what is needed of it. `write_stand_in` fills an empty folder,
    with the same bytes each time.
    """

    role: str = "checkpoint"
    repository: str
    revision: str
    files: Sequence[str]
    write_stand_in: Callable[[Path], object]

    @contextmanager
    def open(self, location: StrPath | None, *, stand_in: bool = False) -> Iterator[Checkpoint]:
        """A folder, `owner/name[@revision]`, the stand-in, or by default the pinned upstream."""
        if stand_in and location is not None:
            raise CheckpointError(f"Give --{self.role} or --stand-in, not both.")
        if stand_in:
            with scratch_folder() as folder:
                self.write_stand_in(folder)
                yield Checkpoint(folder, Source(location=STAND_IN))
        elif location is not None and user_path(location).is_dir():
            yield self._local(user_path(location).resolve())
        else:
            yield self._download(self.repository if location is None else os.fspath(location))

    @contextmanager
    def reopen(self, manifest: Manifest, location: StrPath | None = None) -> Iterator[Checkpoint]:
        """The checkpoint that a bundle was built from, unless `location` names another."""
        source = manifest.get("sources", {}).get(self.role, Source(location="an unknown source"))
        stand_in = location is None and source == Source(location=STAND_IN)
        if location is None and not stand_in:
            location = _find_again(source)
            if location is None:
                raise CheckpointError(
                    f"The bundle was built from {source['location']}, which this machine does not "
                    f"know. Name it with --{self.role}."
                )
        with (
            self.open(location, stand_in=stand_in) as checkpoint,
            _without_marks(checkpoint.folder, self._files(checkpoint.folder)) as folder,
        ):
            yield Checkpoint(folder, checkpoint.source)

    @contextmanager
    def open_under(
        self, adapter: Checkpoint | None, location: StrPath | None, *, stand_in: bool = False
    ) -> Iterator[Checkpoint]:
        """As `open`, but by default the checkpoint that an `adapter` names."""
        if adapter and location is None and not stand_in:
            location = base_of(adapter.folder)
        with self.open(location, stand_in=stand_in) as checkpoint:
            yield checkpoint

    def _files(self, folder: Path) -> list[Path]:
        return sorted({path for glob in self.files for path in folder.glob(glob) if path.is_file()})

    def _local(self, folder: Path) -> Checkpoint:
        """The bundle is public, so it gets the folder's name and digest. The path stays here."""
        files = self._files(folder)
        lines = (f"{hash_file(path)}  {path.relative_to(folder).as_posix()}\n" for path in files)
        digest = hashlib.sha256(os.fsencode("".join(lines))).hexdigest()
        with suppress(OSError):  # without the note, `verify` asks for the folder
            _note(digest).parent.mkdir(parents=True, exist_ok=True)
            _note(digest).write_bytes(os.fsencode(folder))
        if cached := _SNAPSHOT.search(folder.as_posix()):  # whose own name is only a commit
            owner, name, commit = cached.groups()
            return Checkpoint(
                folder, Source(location=f"{owner}/{name}", revision=commit, sha256=digest)
            )
        return Checkpoint(folder, Source(location=folder.name, sha256=digest))

    def _download(self, name: str) -> Checkpoint:
        toy = ", or build a toy with --stand-in" if name == self.repository else ""
        hint = f"Pass a local folder with --{self.role}{toy}."
        match = _HUB_ID.fullmatch(name)
        if match is None or Path(name).exists():
            raise CheckpointError(f"{name}: expected a folder or owner/name[@revision]. {hint}")
        repository, revision = match.groups()
        if revision is None and repository == self.repository:
            revision = self.revision

        from huggingface_hub import snapshot_download

        _log.info("Fetching %s", repository)
        # The Hub's * crosses folders, and would fetch the exports that many repositories carry.
        depth = max(glob.count("/") for glob in self.files)
        try:
            folder = snapshot_download(
                repository,
                revision=revision,
                allow_patterns=list(self.files),
                ignore_patterns="*/" * (depth + 1) + "*",
            )
        except Exception as error:  # each of its HTTP clients has errors of its own
            cause = _why_not_downloaded(error, repository, revision or DEFAULT_BRANCH)
            raise CheckpointError(f"Cannot download {cause} {hint}") from error
        return Checkpoint(Path(folder), Source(location=repository, revision=Path(folder).name))


def _why_not_downloaded(error: BaseException, repository: str, revision: str) -> str:
    if isinstance(error, FileNotFoundError):  # "not in the cache either", with the Hub's failure
        error = error.__cause__ or error
    known = None if isinstance(error, RuntimeError) else explain(error, repository, revision)
    return str(known or f"{repository}: {str(error).rstrip('.')}.")


def _find_again(source: Source) -> StrPath | None:
    with suppress(OSError, KeyError):
        folder = Path(os.fsdecode(_note(source["sha256"]).read_bytes()))
        if folder.is_absolute() and folder.is_dir():  # a note that was cut off would mean "."
            return folder
    return f"{source['location']}@{source['revision']}" if "revision" in source else None


@contextmanager
def _without_marks(folder: Path, files: Sequence[Path]) -> Iterator[Path]:
    """`folder`, or a twin made of links: upstream's loaders fail at a byte order mark."""
    if not (marked := list(filter(_has_mark, files))):
        yield folder
        return
    with scratch_folder() as scratch:
        twin, hidden = Path(scratch, folder.name), shutil.ignore_patterns(".*")
        shutil.copytree(folder, twin, ignore=hidden, copy_function=os.symlink)
        for path in marked:
            (clean := twin / path.relative_to(folder)).unlink()
            clean.write_text(read_text(path), encoding="utf-8")
        yield twin


def _has_mark(path: Path) -> bool:
    if path.suffix not in (".json", ".txt", ".jinja"):
        return False
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4)) != "utf-8"


def _note(digest: str) -> Path:
    # Not ~/Library/Caches, which macOS may empty.
    return Unix("coreml-model-kit").user_cache_path / "sources" / digest
