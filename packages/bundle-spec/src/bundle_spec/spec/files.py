"""Lists a bundle's files, and measures their sizes and hashes."""

import hashlib
import os
import re
import threading
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from bundle_spec.errors import BundleError
from bundle_spec.progress import tracked
from bundle_spec.spec.manifest import CARD, MANIFEST, File, fold, lineage, model_folder
from mlprogram.internal import HEAD_BYTES, is_web_page

# Version control, download caches, Finder and Python leave these. The model card is for people.
_IGNORED_NAMES = {".git", ".gitattributes", ".cache", ".ds_store", "__pycache__"}
_UNLISTED_PATHS = {MANIFEST, CARD}
_INVISIBLE = re.compile(r"[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")  # HFS+ skips these


def list_files(root: Path, listed: Collection[str] = ()) -> list[str]:
    """Every file under `root` that a manifest could list, sorted. A hidden one must be `listed`."""
    found, known = [], {each for path in listed for each in lineage(path)}
    folders = [""] if root.is_dir() else []
    for folder in folders:
        with os.scandir(root / folder) as entries:
            for entry in entries:
                is_hidden = entry.name.startswith(".") and folder + entry.name not in known
                if is_hidden or _is_ignored(entry.name):
                    continue
                if any("\ud800" <= each <= "\udfff" for each in entry.name):
                    raise BundleError(
                        f"{entry.path}: its name cannot be read as UTF-8. "
                        "Rename it or, if the locale is at fault, set PYTHONUTF8=1."
                    )
                if entry.is_dir(follow_symlinks=False):
                    folders.append(f"{folder}{entry.name}/")
                else:
                    found.append(folder + entry.name)
    return sorted(set(found) - _UNLISTED_PATHS)


def is_listable(relative: str) -> bool:
    return relative not in _UNLISTED_PATHS and not any(map(_is_ignored, relative.split("/")))


def _is_ignored(name: str) -> bool:
    """In any spelling, since `.GIT/config` is git's own file on a Mac."""
    return fold(_INVISIBLE.sub("", name)) in _IGNORED_NAMES


def is_saved_page(root: Path, relative: str) -> bool:
    """Whether a model's file, or a binary one, holds what a proxy or a login page answered."""
    if not (model_folder(relative) or relative.endswith((".bin", ".model", ".npy"))):
        return False
    with (root / relative).open("rb") as file:
        return is_web_page(file.read(HEAD_BYTES))


def hash_file(path: Path, *, stop: threading.Event | None = None) -> str:
    digest = hashlib.sha256()
    # Large reads, since a thread waits for the interpreter lock after each one.
    buffer = memoryview(bytearray(min(2**23, path.stat().st_size + 1)))
    with path.open("rb", buffering=0) as file:
        while (count := file.readinto(buffer)) and not (stop and stop.is_set()):
            digest.update(buffer[:count])
    return digest.hexdigest()


@contextmanager
def hashing(root: Path, paths: Sequence[str]) -> Iterator[Iterator[tuple[str, str]]]:
    """Each path with its SHA-256. Other threads start on them at once, and stop with the block."""
    stop = threading.Event()
    pool = ThreadPoolExecutor(min(4, os.cpu_count() or 1))
    try:
        hashes = pool.map(lambda path: hash_file(root / path, stop=stop), paths)
        yield zip(tracked(paths, "Hashing files"), hashes, strict=True)
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)


def measure_files(root: Path, paths: Sequence[str]) -> dict[str, File]:
    for path in paths:
        if not (root / path).is_file():
            raise BundleError(
                f"{root / path}: expected a file, found a link or a device. Remove it."
            )
    with hashing(root, paths) as hashes:
        return {path: File(size=(root / path).stat().st_size, sha256=each) for path, each in hashes}
