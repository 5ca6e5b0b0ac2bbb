"""From one commit on the Hub to a folder of real files."""

import logging
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from bundle_spec.errors import BundleError, FileError, HubError
from bundle_spec.hub.remote import DEFAULT_BRANCH, Remote, RemoteFile, is_commit, parse_address
from bundle_spec.paths import user_path
from bundle_spec.spec.files import hash_file, is_listable, list_files
from bundle_spec.spec.manifest import (
    CARD,
    MANIFEST,
    Manifest,
    is_inside,
    name_clashes,
    probe_files,
    read_manifest,
)
from bundle_spec.spec.variants import variant_files
from bundle_spec.strict_json import format_json
from bundle_spec.writing import atomic, keeping, transaction
from bundle_spec.writing.identity import another_bundle, existing_bundle, require_same_bundle
from bundle_spec.writing.init import describe_files
from bundle_spec.writing.ownership import RECEIPT, Ownership, read_receipt
from mlprogram import Error
from mlprogram.types import StrPath

_log = logging.getLogger(__name__)

_KEPT_SECONDS = 7 * 24 * 3600  # a program that is still running may load from an older copy

FileListCheck = Callable[[object, Collection[str]], None]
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
    with atomic.locked(root):
        return _pull(remote, commit, variant, root, older=root)


def cached_copy(address: str, undeclared: FileListCheck) -> Path:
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
        if MANIFEST not in files and any(map(is_listable, files)):
            undeclared(address, files)
        variant = read_receipt(last).get("variant") if last else None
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
    return copy if is_commit(commit) and read_receipt(copy) else None


def _refer(repository: str, revision: str, commit: str) -> None:
    reference = _reference(repository, revision)
    reference.parent.mkdir(exist_ok=True)
    (new := reference.with_suffix(f".{os.getpid()}")).write_text(commit, encoding="ascii")
    new.replace(reference)


def _pull_into_cache(remote: Remote, revision: str, commit: str, variant: str | None) -> Pull:
    root = _cache(remote.repository) / commit
    with atomic.locked(root, wait=True):
        last = _last_copy(remote.repository, revision)
        result = _pull(remote, commit, variant, root, older=root if root.exists() else last or root)
        if last:
            os.utime(last)  # `_prune` keeps it for a week from this time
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
                with suppress(BundleError), atomic.locked(copy := cache / commit):
                    if path != copy:
                        shutil.rmtree(path, ignore_errors=True)
                    elif _is_as_pulled(copy):  # renamed first, or half of it could pass for whole
                        shutil.rmtree(copy.rename(atomic.beside(copy, "staging")))


def _is_stale(folder: Path) -> bool:
    return folder.is_dir() and time.time() - folder.stat().st_mtime > _KEPT_SECONDS


def _is_as_pulled(root: Path) -> bool:
    """Whether nobody has added a file to it, or changed one."""
    files = {p for p in atomic.walk(root)[0] if p != RECEIPT and not p.endswith(".DS_Store")}
    if "sha256" in (receipt := read_receipt(root)):
        return all(map(Ownership(root, None).is_as_pulled, files))
    # A receipt of 0.2.0 has only the card's hash.
    return (
        files <= {MANIFEST, *receipt.get("files", [])}
        and all((root / p).stat().st_mtime <= (root / RECEIPT).stat().st_mtime for p in files)
        and (CARD not in files or hash_file(root / CARD) == receipt.get("card"))
    )


def _pull(remote: Remote, commit: str, variant: str | None, root: Path, *, older: Path) -> Pull:
    old, origin = _examine(remote, root)
    parts = atomic.beside(root, "download")  # named by hash, and kept until the pull is whole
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

    with _naming(root), atomic.replacing(root) as new:
        tree = remote.files(commit)
        manifest = None
        if MANIFEST in tree:
            atomic.link_or_copy(obtain([MANIFEST], tree[MANIFEST]), new / MANIFEST)
            manifest = _read_published(remote.repository, new)
        if origin.casefold() != remote.repository.casefold():
            if origin and old.manifest is None:
                raise another_bundle(root, f"pulled from {origin}")
            require_same_bundle(root, old.manifest, manifest)
        wanted = _wanted(remote.repository, tree, manifest, variant)
        by_content = defaultdict(list)  # a package and its compiled model share their weights
        for path, file in wanted.items():
            by_content[file].append(path)
        for file, (first, *others) in by_content.items():
            atomic.link_or_copy(obtain([first, *others], file), new / first)
            for path in others:
                (new / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(new / first, new / path)
        hashes = {p: file.digest for p, file in wanted.items() if file.has_sha256}
        hashes |= {p: hash_file(new / p) for p in atomic.walk(new)[0] if p not in hashes}
        for path, entry in old.files.items():  # a person's stays theirs, though the Hub has it too
            if (
                entry.get("by_hand")
                and entry["sha256"] == hashes.get(path)
                and old.is_by_hand(path)
            ):
                del hashes[path]
        receipt = {
            "repository": remote.repository,
            "commit": commit,
            "variant": variant,
            "sha256": dict(sorted(hashes.items())),
        }
        (new / RECEIPT).parent.mkdir(exist_ok=True)
        (new / RECEIPT).write_text(format_json(receipt), encoding="utf-8")
        _keep_the_rest(old, new, manifest, wanted)
    shutil.rmtree(parts, ignore_errors=True)
    return Pull(
        path=str(root),
        repository=remote.repository,
        commit=commit,
        variant=variant,
        download_bytes=downloaded,
    )


@contextmanager
def _naming(root: Path) -> Iterator[None]:
    """A write that fails, as on a full disk, does not say where it was to go."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = str(root)
        raise


def _examine(remote: Remote, root: Path) -> tuple[Ownership, str]:
    """Who wrote what is in the folder, and the repository that it was pulled from, if any."""
    transaction.finish_edit(root)
    receipt = read_receipt(root)
    manifest = existing_bundle(root) if (root / MANIFEST).exists() or not receipt else None
    if "sha256" in receipt or not receipt:
        return Ownership(root, manifest), receipt.get("repository", "")
    # A receipt of 0.2.0 names only the commit, but the Hub knows what was in that.
    try:
        tree = remote.files(receipt.get("commit", ""))
    except HubError as error:
        if error.status != 404:
            raise
        return Ownership(root, manifest, {CARD: receipt.get("card", "")}), "another repository"
    paths = [p for p in (MANIFEST, *receipt.get("files", [])) if p in tree and (root / p).is_file()]
    hashes = {path: hash_file(root / path) for path in paths}
    pulled = {path: each for path, each in hashes.items() if tree[path].matches(root / path, each)}
    return Ownership(root, manifest, pulled), remote.repository


def _keep_the_rest(
    old: Ownership, new: Path, published: Manifest | None, pulled: Collection[str]
) -> None:
    """Carry over what is not a pull's to replace, and keep the manifest true to the folder."""

    def may_go(path: str) -> bool:
        return path == RECEIPT or old.is_as_pulled(path) or old.is_superseded(path)

    manifest = deepcopy(published)
    keeping.carry_over(old, new, manifest, may_go=may_go)
    if manifest is not None and manifest != published:
        transaction.write_manifest(new, manifest, old.root)
    elif manifest is None and (new / MANIFEST).exists():  # `init` wrote it after an earlier pull
        try:
            with transaction.edit(new) as draft:
                known = {*draft.manifest["files"], *pulled}
                present = [path for path in list_files(new, known) if path in known]
                describe_files(new, draft.manifest, present)
        except Error as error:
            _log.warning("%s is out of date: %s", old.root / MANIFEST, error)
    atomic.copy_modes(old.root, new)


def _read_published(repository: str, folder: Path) -> Manifest:
    try:
        return read_manifest(folder)
    except (BundleError, FileError) as error:
        raise BundleError(str(error).replace(str(folder), repository)) from error


def _wanted(
    repository: str, tree: Mapping[str, RemoteFile], manifest: Manifest | None, variant: str | None
) -> dict[str, RemoteFile]:
    """The files to fetch, with the manifest's hashes if there is one, and else the Hub's."""
    if manifest is not None:
        files = manifest["files"]
        paths = set(files)
        if variant is not None:
            paths &= variant_files(manifest, variant) | probe_files(manifest)
        wanted = {p: RemoteFile(files[p]["size"], files[p]["sha256"]) for p in sorted(paths)}
    elif variant is not None:
        raise BundleError(f"{repository}: it has no {MANIFEST}, and so no variant {variant!r}.")
    else:
        wanted = {path: file for path, file in tree.items() if is_listable(path)}
    for path, file in wanted.items():
        if not (is_inside(path) and is_listable(path) and file.digest.isalnum()):
            raise BundleError(f"{repository}: the path {path!r} leaves the bundle.")
        if path not in tree or tree[path].size != file.size:
            found = f"{tree[path].size:,}" if path in tree else "no such file"
            raise BundleError(
                f"{repository}: {path}: expected {file.size:,} bytes, as {MANIFEST} says; "
                f"found {found} on the Hub. Tell the publisher."
            )
    if not wanted:
        raise BundleError(f"{repository}: this revision has no files. Is it on another branch?")
    wanted |= {CARD: tree[CARD]} if CARD in tree else {}
    for group in name_clashes([MANIFEST, *wanted]):
        names = " and ".join(map(ascii, group))
        raise BundleError(f"{repository}: {names} are one name on a Mac. Tell the publisher.")
    return wanted
