"""From one commit on the Hub to a folder of real files."""

import logging
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from bundle_spec import folders, measure, writer
from bundle_spec.errors import BundleError, FileError, HubError
from bundle_spec.hub.remote import DEFAULT_BRANCH, Remote, RemoteFile, is_commit, parse_address
from bundle_spec.manifest import CARD, MANIFEST, is_inside, probe_files, read_manifest
from bundle_spec.paths import user_path
from bundle_spec.textfile import format_json, read_json
from bundle_spec.variants import variant_files
from mlprogram.reader.package import StrPath

_log = logging.getLogger(__name__)

# What a pull put in a folder. Anything else there is a person's, and survives the next pull.
_RECEIPT = ".cache/coreml-bundle-pull.json"
_KEPT_SECONDS = 7 * 24 * 3600  # a program that is still running may load from an older copy

Screen = Callable[[object, Collection[str]], None]
"""Given a repository's name and its files' paths, it raises if they are not worth a download."""


@dataclass(frozen=True, kw_only=True)
class Pull:
    path: str
    repository: str
    commit: str
    variant: str | None
    download_bytes: int


def pull(address: str, *, out: StrPath | None = None, variant: str | None = None) -> Pull:
    """Download `owner/name[@revision]` into the folder `out`, or into the cache.

    Every file comes from one commit and is checked against its hash. A pull that fails leaves an
    older copy as it was, and the next one goes on from where it stopped.
    """
    repository, revision = parse_address(address)
    remote = Remote(repository)
    commit = remote.head(revision or DEFAULT_BRANCH).commit
    if out is None:
        return _pull_into_cache(remote, revision or DEFAULT_BRANCH, commit, variant)
    root = user_path(out).resolve()
    with folders.locked(root):
        return _pull(remote, commit, variant, root, older=root)


def cached_copy(address: str, undeclared: Screen) -> Path:
    """An up-to-date copy in the cache, or the last one there if the Hub cannot be asked."""
    repository, revision = parse_address(address)
    revision = revision or DEFAULT_BRANCH
    last = _last_copy(repository, revision)
    if last and is_commit(revision):
        with suppress(OSError):  # the cache may be read-only
            _refer(repository, revision, revision)
        return last
    remote = Remote(repository)
    try:
        commit = remote.head(revision, patient=last is None).commit
        if last and last.name == commit:
            _prune(repository)
            return last
        files = remote.files(commit)
        if MANIFEST not in files and any(map(measure.is_listable, files)):
            undeclared(address, files)
        variant = _receipt(last).get("variant") if last else None
        return Path(_pull_into_cache(remote, revision, commit, variant).path)
    except HubError as error:
        if last is None:
            raise
        _log.warning("%s Using the copy of commit %s.", error, last.name[:7])
        return last


def _cache(repository: str) -> Path:
    """Each commit has its own folder, so an update never changes files under a running program."""
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE, "coreml-bundle", repository.replace("/", "--")).resolve()


def _reference(repository: str, revision: str) -> Path:
    return _cache(repository) / "refs" / f"{quote(revision, safe='')}.txt"


def _last_copy(repository: str, revision: str) -> Path | None:
    commit = revision
    with suppress(OSError):
        commit = _reference(repository, revision).read_text(encoding="ascii")
    copy = _cache(repository) / commit
    return copy if is_commit(commit) and _receipt(copy) else None


def _refer(repository: str, revision: str, commit: str) -> None:
    reference = _reference(repository, revision)
    reference.parent.mkdir(exist_ok=True)
    (new := reference.with_suffix(f".{os.getpid()}")).write_text(commit, encoding="ascii")
    new.replace(reference)


def _pull_into_cache(remote: Remote, revision: str, commit: str, variant: str | None) -> Pull:
    root = _cache(remote.repository) / commit
    with folders.locked(root, wait=True):
        last = _last_copy(remote.repository, revision)
        result = _pull(remote, commit, variant, root, older=root if root.exists() else last or root)
        if last:
            os.utime(last)  # its week begins now
        _refer(remote.repository, revision, commit)
    _prune(remote.repository)
    return result


def _prune(repository: str) -> None:
    """Remove the copies and broken-off downloads that no revision has named for a week."""
    cache = _cache(repository)
    with suppress(OSError):
        named = {path.read_text(encoding="ascii") for path in cache.glob("refs/*.txt")}
        for path in cache.iterdir():
            commit = path.name.lstrip(".").partition(".")[0]
            if is_commit(commit) and commit not in named and _is_stale(path):
                with suppress(BundleError), folders.locked(copy := cache / commit):
                    if path != copy:
                        shutil.rmtree(path, ignore_errors=True)
                    elif _is_as_pulled(copy):  # renamed first, or half of it could pass for whole
                        shutil.rmtree(copy.rename(folders.beside(copy, "staging")))


def _is_stale(folder: Path) -> bool:
    return folder.is_dir() and time.time() - folder.stat().st_mtime > _KEPT_SECONDS


def _is_as_pulled(copy: Path) -> bool:
    """Whether nobody has added a file to it, or changed one."""
    pulled = _owned(copy) & {_RECEIPT, MANIFEST, *_receipt(copy).get("files", [])}
    files = [path for path in copy.rglob("*") if not path.is_dir() and path.name != ".DS_Store"]
    return all(path.relative_to(copy).as_posix() in pulled for path in files) and all(
        path.stat().st_mtime <= (copy / _RECEIPT).stat().st_mtime for path in files
    )


def _pull(remote: Remote, commit: str, variant: str | None, root: Path, *, older: Path) -> Pull:
    owned = _owned(root)
    parts = folders.beside(root, "download")  # named by hash, and kept until the pull is whole
    downloaded = 0

    def obtain(paths: list[str], file: RemoteFile) -> Path:
        nonlocal downloaded
        for there in (older / path for path in paths):
            if not there.is_symlink() and file.matches(there):
                return there
        part = parts / file.digest
        downloaded += max(0, file.size - (part.stat().st_size if part.exists() else 0))
        remote.download(commit, paths[0], file, part)
        return part

    with folders.replacing(root) as new:
        tree = remote.files(commit)
        if MANIFEST in tree:
            folders.link_or_copy(obtain([MANIFEST], tree[MANIFEST]), new / MANIFEST)
        wanted = _wanted(remote.repository, tree, new, variant)
        by_content = defaultdict(list)  # a package and its compiled model share their weights
        for path, file in wanted.items():
            by_content[file].append(path)
        for file, (first, *others) in by_content.items():
            folders.link_or_copy(obtain([first, *others], file), new / first)
            for path in others:
                (new / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(new / first, new / path)
        card = measure.sha256(new / CARD) if CARD in wanted else None
        receipt = {"commit": commit, "variant": variant, "card": card, "files": sorted(wanted)}
        (new / _RECEIPT).parent.mkdir(exist_ok=True)
        (new / _RECEIPT).write_text(format_json(receipt), encoding="utf-8")
        folders.carry_over(root, new, owned=owned)
    shutil.rmtree(parts, ignore_errors=True)
    return Pull(
        path=str(root),
        repository=remote.repository,
        commit=commit,
        variant=variant,
        download_bytes=downloaded,
    )


def _wanted(
    repository: str, tree: Mapping[str, RemoteFile], new: Path, variant: str | None
) -> dict[str, RemoteFile]:
    """The files to fetch, with the manifest's hashes if there is one, and else the Hub's."""
    if MANIFEST in tree:
        try:
            manifest = read_manifest(new)
        except (BundleError, FileError) as error:
            raise BundleError(str(error).replace(str(new), repository)) from error
        files = manifest["files"]
        paths = set(files)
        if variant is not None:
            paths &= variant_files(manifest, variant) | probe_files(manifest)
        wanted = {p: RemoteFile(files[p]["size"], files[p]["sha256"]) for p in sorted(paths)}
    elif variant is not None:
        raise BundleError(f"{repository}: it has no {MANIFEST}, and so no variant {variant!r}.")
    else:
        wanted = {path: file for path, file in tree.items() if measure.is_listable(path)}
    for path, file in wanted.items():
        if not (is_inside(path) and measure.is_listable(path) and file.digest.isalnum()):
            raise BundleError(f"{repository}: the path {path!r} leaves the bundle.")
        if path not in tree or tree[path].size != file.size:
            found = f"{tree[path].size:,}" if path in tree else "no such file"
            raise BundleError(
                f"{repository}: {path}: expected {file.size:,} bytes, as {MANIFEST} says; "
                f"found {found} on the Hub. Tell the publisher."
            )
    if not wanted:
        raise BundleError(f"{repository}: this revision has no files. Is it on another branch?")
    return wanted | ({CARD: tree[CARD]} if CARD in tree else {})


def _receipt(root: Path) -> dict[str, Any]:
    with suppress(FileError):
        if isinstance(receipt := read_json(root / _RECEIPT), dict):
            return receipt
    return {}


def _owned(root: Path) -> set[str]:
    """The files that a pull may replace. A folder that no tool made is refused."""
    receipt = _receipt(root)
    has_manifest = (root / MANIFEST).exists()
    manifest = writer.replaceable(root) if has_manifest or not receipt else None
    owned = {_RECEIPT, *receipt.get("files", []), *writer.built_files(manifest)}
    if (root / CARD).is_file() and measure.sha256(root / CARD) != receipt.get("card"):
        owned.discard(CARD)
    return owned
