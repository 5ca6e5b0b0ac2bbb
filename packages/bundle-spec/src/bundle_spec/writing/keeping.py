"""The files that a tool may not replace: each stays where it is, or is set aside as `NAME.orig`."""

import copy
import filecmp
import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from bundle_spec.spec.files import is_listable, list_files, measure_files
from bundle_spec.spec.manifest import (
    CARD,
    MANIFEST,
    Manifest,
    fold,
    indexed_names,
    is_under,
    lineage,
    model_folder,
    model_folders,
    verified_config,
)
from bundle_spec.spec.models import os_order
from bundle_spec.spec.privacy import PRIVATE
from bundle_spec.spec.schema import follow_pointer
from bundle_spec.spec.variants import identify
from bundle_spec.strict_json import format_json, read_json
from bundle_spec.writing import atomic
from bundle_spec.writing.ownership import RECEIPT, Ownership

_log = logging.getLogger(__name__)


def carry_over(
    old: Ownership,
    new: Path,
    manifest: Manifest | None,
    *,
    may_go: Callable[[str], bool],
    removed: Collection[str] = (),
) -> None:
    """Link the old folder's files into its replacement, `new`, except where `may_go` is true.

    Those that were published are listed in its `manifest`. A person's card wins over a new one.
    A file that was `removed` from `new` on purpose comes back only under another name.
    """
    present, empty_folders = atomic.walk(old.root)
    staying = [path for path in present if not may_go(path)]
    if CARD in staying:
        (new / CARD).unlink(missing_ok=True)
    written = atomic.walk(new)[0]
    is_pull = RECEIPT in written  # a pull can fetch its old files again
    measurements = [
        path
        for path in present
        if old.is_measurement(path, written) and not (is_pull and old.is_as_pulled(path))
    ]
    staying = list(dict.fromkeys([*staying, *measurements]))
    names = _TakenPaths([*written, MANIFEST] if manifest else written)
    displaced = _displaced_models(old, {*present} - {*staying}, written, manifest)
    moves: dict[str, str] = {}
    in_the_way = []
    for path in staying:
        if _is_there_already(old, path, new, manifest):
            continue
        is_in_displaced_model = model_folder(path) in displaced and is_listable(path)
        if path in removed or path in measurements or is_in_displaced_model or names.clash(path):
            in_the_way.append(path)
        else:
            moves[path] = path
            names.take(path)
    moves |= {path: names.set_aside(path) for path in in_the_way}
    _link_files(old, new, moves, measurements)
    if manifest is not None:
        unmoved = [path for path, target in moves.items() if path == target]
        _list_again(old, new, unmoved, manifest, present=written)
        _declare_kept_models(old, manifest, displaced)
        _update_indexes(old, new, manifest)
    for folder in empty_folders:
        with suppress(OSError):  # a file has its name
            (new / folder).mkdir(parents=True)


def make_room(
    old: Ownership,
    staging: Path,
    manifest: Manifest,
    removed: Collection[str],
    amended: Collection[str],
) -> list[str]:
    """Return the files that an edit removes, and set aside any hand-written one that it replaces.

    An `amended` file still has the person's text, so it is only marked `by_hand`.
    """
    staged = set(atomic.walk(staging)[0])
    names = _TakenPaths(staged)
    unlisted = (p for p in staged if not is_listable(p) and (old.root / p).is_file())
    present = {*list_files(old.root, old.files), *unlisted}
    leaving, in_the_way = [], []
    for path in sorted(present - {MANIFEST}):
        is_meant = path in staged or is_under(path, removed)
        if not (is_meant or names.clash(path)) or _is_there_already(old, path, staging, manifest):
            continue
        if path in amended and old.is_by_hand(path):
            manifest["files"][path]["by_hand"] = True
        elif not is_meant or old.is_by_hand(path):
            in_the_way.append(path)
        if path not in staged:
            leaving.append(path)
            manifest["files"].pop(path, None)
    for path in present:
        names.take(path)
    moves = {path: names.set_aside(path) for path in in_the_way}
    _link_files(old, staging, moves)
    return leaving + [path for path in removed if is_under(path, {PRIVATE}) and path not in staged]


def join_variants(manifest: Manifest, present: Collection[str], added: Iterable[str]) -> None:
    """In a copy of one variant, add new files to it. Else the copy would look incomplete."""
    if added := {model_folder(path) or path for path in added}:
        for name in identify(manifest, {p for p in present if not is_under(p, added)})[0]:
            paths = manifest["variants"][name]["paths"]
            paths += sorted(added.difference(paths))


def _link_files(
    old: Ownership, new: Path, moves: Mapping[str, str], measurements: Collection[str] = ()
) -> None:
    for path, target in moves.items():
        atomic.link_or_copy(old.root / path, new / target)
        if target != path:
            reason = (
                "it measured the old build" if path in measurements else "it may hold your work"
            )
            _log.warning("%s is set aside as %s, since %s.", old.root / path, target, reason)


def _list_again(
    old: Ownership, new: Path, paths: Iterable[str], manifest: Manifest, *, present: Collection[str]
) -> None:
    """List those of `paths` that the old manifest published, and no others."""
    published = [path for path in paths if path in old.published and (new / path).is_file()]
    for path, entry in measure_files(new, published).items():
        before = old.files[path]
        entry["added"], entry["by_hand"] = True, old.is_by_hand(path)
        if before.get("chosen"):
            entry["chosen"] = True
        if before.get("schema") in manifest["files"]:
            entry["schema"] = before["schema"]
        manifest["files"][path] = entry
    join_variants(manifest, present, published)


def _update_indexes(old: Ownership, new: Path, manifest: Manifest) -> None:
    """Name the files that were carried over, such as a voice, in the lists that an app reads."""
    indexes = manifest.get("indexes") or (old.manifest.get("indexes", []) if old.manifest else [])
    for index in indexes:
        path, names = index["file"], indexed_names(manifest, index)
        if path not in manifest["files"] or not (new / path).is_file():
            continue
        document = read_json(new / path)
        listed = follow_pointer(document, index["pointer"])
        if not isinstance(listed, list) or set(names) <= set(map(str, listed)):
            continue
        listed[:] = names
        (new / path).unlink()  # it may be a hard link to the older one
        (new / path).write_text(format_json(document), encoding="utf-8", newline="")
        entry = manifest["files"][path]
        verified = verified_config(manifest)
        was_verified = verified.get(path) == entry["sha256"]
        entry.update(measure_files(new, [path])[path])
        if was_verified:
            verified[path] = entry["sha256"]
        manifest["indexes"] = indexes


def _displaced_models(
    old: Ownership, gone: Iterable[str], written: Iterable[str], manifest: Manifest | None
) -> set[str]:
    """The models that cannot stay: each has lost a file, or its graph is written anew."""
    models = model_folders(gone)
    for name, graph in old.manifest["graphs"].items() if old.manifest else ():
        paths = graph["formats"].values()
        if (manifest and name in manifest["graphs"]) or not models.isdisjoint(paths):
            models.update(paths)
    stems = {model.rpartition(".")[0] for model in model_folders(written)}
    return models | {f"{stem}.{suffix}" for stem in stems for suffix in ("mlpackage", "mlmodelc")}


def _declare_kept_models(old: Ownership, manifest: Manifest, displaced: Collection[str]) -> None:
    if old.manifest is None:
        return
    models = model_folders(manifest["files"]).difference(displaced)
    for name, graph in old.manifest["graphs"].items():
        if models.issuperset(graph["formats"].values()):
            manifest["graphs"][name] = copy.deepcopy(graph)
            for system, needed in old.manifest["minimum_os"].items():
                declared = manifest["minimum_os"].get(system, "0")
                manifest["minimum_os"][system] = max(declared, needed, key=os_order)


def _is_there_already(old: Ownership, path: str, new: Path, manifest: Manifest | None) -> bool:
    """Whether `new` has the same bytes at that path. A person's are then marked as theirs."""
    first, second = old.root / path, new / path
    if first.is_symlink() or not (first.is_file() and second.is_file()):
        return False
    is_same = first.samefile(second) or filecmp.cmp(first, second, shallow=False)
    if is_same and manifest and path in manifest["files"] and old.is_by_hand(path):
        manifest["files"][path]["by_hand"] = True
    return is_same


class _TakenPaths:
    """The paths that are taken in a folder, on a disk that ignores case and Unicode form too."""

    def __init__(self, files: Iterable[str]) -> None:
        self._files: set[str] = set()
        self._spellings: dict[str, str] = {}
        for path in files:
            self.take(path)

    def take(self, path: str) -> None:
        self._files.add(fold(path))
        self._spellings |= {fold(each): each for each in lineage(path)}

    def clash(self, path: str) -> str | None:
        """The outermost part of a new file's path that is taken."""
        for each in reversed(list(lineage(path))):
            taken = self._spellings.get(fold(each))
            if taken and (each == path or taken != each or fold(each) in self._files):
                return each
        return None

    def set_aside(self, path: str) -> str:
        """Reserve a free `.orig` path for a file, outside any model's folder."""
        part: str | None = model_folder(path) or self.clash(path) or path
        while part:
            path = f"{part}.orig{path.removeprefix(part)}"
            part = self.clash(path)
        self.take(path)
        return path
