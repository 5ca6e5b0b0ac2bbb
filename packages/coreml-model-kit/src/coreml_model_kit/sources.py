"""Where checkpoints come from: a folder, the Hub, or a model package's stand-in."""

import hashlib
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from bundle_spec.manifest import Manifest, Source
from bundle_spec.measure import sha256
from coreml_model_kit.errors import CheckpointError

STAND_IN = "stand-in"

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?")
_log = logging.getLogger(__name__)

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder, and what `bundle.json` says of where it came from."""

    folder: Path
    source: Source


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
    def open(self, location: Location | None, *, stand_in: bool = False) -> Iterator[Checkpoint]:
        """A folder, `owner/name[@revision]`, the stand-in, or by default the pinned upstream."""
        if stand_in and location is not None:
            raise CheckpointError(f"Give --{self.role} or --stand-in, not both.")
        if stand_in:
            with tempfile.TemporaryDirectory() as folder:
                self.write_stand_in(Path(folder))
                yield Checkpoint(Path(folder), Source(location=STAND_IN))
        elif location is not None and Path(location).expanduser().is_dir():
            yield self._local(Path(location).expanduser().resolve())
        else:
            yield self._download(self.repository if location is None else os.fspath(location))

    @contextmanager
    def reopen(self, manifest: Manifest, location: Location | None = None) -> Iterator[Checkpoint]:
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
        with self.open(location, stand_in=stand_in) as checkpoint:
            yield checkpoint

    def _local(self, folder: Path) -> Checkpoint:
        """The bundle is public, so it gets the folder's name and digest. The path stays here."""
        files = sorted(
            {path for glob in self.files for path in folder.glob(glob) if path.is_file()}
        )
        lines = (f"{sha256(path)}  {path.relative_to(folder).as_posix()}\n" for path in files)
        digest = hashlib.sha256(os.fsencode("".join(lines))).hexdigest()
        with suppress(OSError):  # without the note, `verify` asks for the folder
            _note(digest).parent.mkdir(parents=True, exist_ok=True)
            _note(digest).write_bytes(os.fsencode(folder))
        return Checkpoint(folder, Source(location=folder.name, sha256=digest))

    def _download(self, name: str) -> Checkpoint:
        hint = f"Pass a local folder with --{self.role}, or build a toy with --stand-in."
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
            cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
            raise CheckpointError(
                f"{name}: no such folder, and the Hub did not deliver it ({cause}). {hint}"
            ) from error
        return Checkpoint(Path(folder), Source(location=repository, revision=Path(folder).name))


def _find_again(source: Source) -> Location | None:
    if "revision" in source:
        return f"{source['location']}@{source['revision']}"
    with suppress(OSError, KeyError):
        folder = Path(os.fsdecode(_note(source["sha256"]).read_bytes()))
        return folder if folder.is_dir() else None
    return None


def _note(digest: str) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache, "coreml-model-kit", "sources", digest)
