"""From a folder to one commit on the Hub. Nothing is sent until every check has passed."""

import logging
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, get_args

from bundle_spec.checks.diff import compare
from bundle_spec.checks.diff.snapshot import HubCommit, Snapshot
from bundle_spec.checks.lint import lint
from bundle_spec.checks.validate import validate
from bundle_spec.errors import BundleError, FileError, HubError
from bundle_spec.hub.locate import locate
from bundle_spec.hub.remote import DEFAULT_BRANCH, Remote, RemoteFile, is_commit, parse_address
from bundle_spec.publish import gates
from bundle_spec.publish.card import update_card
from bundle_spec.publish.changelog import write_changelog
from bundle_spec.spec.files import is_listable
from bundle_spec.spec.manifest import (
    CARD,
    MANIFEST,
    UNNAMED_LICENSE,
    data_files,
    license_files,
    model_folder,
    read_manifest,
)
from bundle_spec.spec.privacy import Privacy, why_private_by_name
from bundle_spec.spec.rules import broken, is_blocking
from bundle_spec.text_files import read_text
from bundle_spec.writing import atomic
from bundle_spec.writing.init import unlist
from bundle_spec.writing.transaction import edit
from mlprogram import Finding, InputError
from mlprogram.types import StrPath

Override = Literal["push-unverified", "push-format", "push-replay", "push-breaking"]

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Push:
    """`accepted` is whether the checks passed. `commit` is None unless the Hub now has it."""

    accepted: bool
    repository: str
    revision: str
    findings: tuple[Finding, ...]
    parent: str | None = None
    commit: str | None = None
    tag: str | None = None
    uploads: tuple[str, ...] = ()
    removals: tuple[str, ...] = ()
    upload_bytes: int = 0
    private: bool | None = None  # of the repository, once the Hub has been asked


def push(
    bundle: StrPath,
    repository: str,
    *,
    revision: str | None = None,
    parent: str | None = None,
    private: bool = False,
    public: bool = False,
    dry_run: bool = False,
    allow: Collection[Override] = (),
    changelog: bool = False,
) -> Push:
    """Publish a bundle as one commit on the branch `revision`, by default `main`.

    A valid bundle may go to any other branch. `main` has further rules, which `allow` sets aside
    by id, and there the commit is tagged with the bundle's version. The commit's parent is the
    branch's head as first seen, which must be `parent` if that is given.

    A new repository is private, unless it is to be `public`. With that or `private`, an existing
    one must be so already. With `changelog`, what differs from `main` first goes into the bundle's
    `CHANGELOG.md`.
    """
    repository, branch = _destination(repository, revision)
    if unknown := sorted(set(allow) - set(get_args(Override))):
        raise InputError(f"allow: expected {', '.join(get_args(Override))}; found {unknown[0]!r}.")
    if private and public:
        raise InputError("Give --private or --public, not both.")
    folder = locate(bundle).resolve()
    findings: list[Finding] = []

    def outcome() -> Push:
        judged = tuple(
            replace(each, waived="allowed for this push") if each.rule in allow else each
            for each in findings
        )
        accepted = not any(map(is_blocking, judged))
        return Push(accepted=accepted, repository=repository, revision=branch, findings=judged)

    with (
        _prepared(folder, repository if changelog else None, dry_run=dry_run) as root,
        atomic.locked(root),
        TemporaryDirectory() as scratch,
    ):
        findings += _check_locally(root, branch)
        if not outcome().accepted:
            return outcome()
        target = _Target(Remote(repository), branch, root, Path(scratch))
        target.require(parent=parent, private=private, public=public)
        if branch == DEFAULT_BRANCH:
            findings += [*target.check_version(), *target.check_compatibility()]
        if not outcome().accepted:
            return outcome()
        uploads, removals = target.changes()
        plan = replace(
            outcome(),
            parent=target.base.commit if target.base else None,
            tag=target.tag if branch == DEFAULT_BRANCH else None,
            private=not public if target.main is None else target.main.private,
            uploads=tuple(uploads),
            removals=tuple(removals),
            upload_bytes=sum(path.stat().st_size for path in uploads.values()),
        )
        if dry_run:
            return plan
        parent, commit = target.send(uploads, removals, private=not public)
        for path in target.private(removals):
            _log.warning("%s is off the branch, but stays in the repository's history.", path)
        return replace(plan, parent=parent, commit=commit)


@contextmanager
def _prepared(root: Path, changelog_for: str | None, *, dry_run: bool) -> Iterator[Path]:
    """The bundle, with no private file listed and any entry in its changelog.

    If a dry run must change it for that, it gets a copy made of hard links.
    """
    private = _private_extras(root)
    with TemporaryDirectory() as scratch:
        if dry_run and (private or changelog_for):
            root = shutil.copytree(
                root,
                Path(scratch, root.name),
                symlinks=True,
                copy_function=lambda old, new: atomic.link_or_copy(Path(old), Path(new)),
                ignore=shutil.ignore_patterns(".git", ".cache"),
            )
        if private:
            with edit(root) as draft:
                unlist(draft.manifest, private)
        if changelog_for:
            write_changelog(root, changelog_for)
        yield root


def _private_extras(root: Path) -> dict[str, str]:
    """The listed private files that the bundle works without. For any other, a gate refuses."""
    try:
        manifest = read_manifest(root)
    except (BundleError, FileError):
        return {}  # `validate` says what is wrong
    needed = data_files(manifest) | license_files(manifest)
    return {
        path: reason
        for path, reason in Privacy(root).listed_but_private(manifest).items()
        if why_private_by_name(path) or not (path in needed or model_folder(path))
    }


def _destination(address: str, revision: str | None) -> tuple[str, str]:
    repository, named = parse_address(address)
    if named and revision and named != revision:
        raise InputError(f"{address}: it names the branch {named}, but --revision is {revision}.")
    branch = revision or named or DEFAULT_BRANCH
    # Other spellings of the default branch would get round its rules.
    if branch == "HEAD" or branch.startswith(("refs/", "heads/")) or is_commit(branch):
        raise InputError(f"--revision: expected a branch's plain name, found {branch!r}.")
    return repository, branch


def _check_locally(root: Path, branch: str) -> list[Finding]:
    findings = validate(root)
    if any(map(is_blocking, findings)):
        return findings
    manifest = read_manifest(root)
    if any(terms["id"] == UNNAMED_LICENSE for terms in manifest.get("licenses", [])):
        _log.warning(
            "Its card will name no licence. Name one with `coreml-bundle init --license ID`."
        )
    refusals = list(gates.for_any_branch(manifest, findings))
    if branch == DEFAULT_BRANCH:
        refusals += gates.for_default_branch(manifest, findings)
    return [*findings, *lint(root), *refusals]


def how_to_publish(repository: str) -> str:
    return f"To make it public, with all its history, run: hf repos settings {repository} --public"


class _Target:
    """A branch as it was when first seen, beside the valid bundle that is to go there."""

    def __init__(self, remote: Remote, branch: str, root: Path, scratch: Path) -> None:
        self._remote, self._branch, self._root = remote, branch, root
        self._manifest = read_manifest(root)
        self._card = scratch / CARD
        self.tag = f"v{self._manifest['version']}"
        self.main = remote.find(DEFAULT_BRANCH)
        self._tags = remote.tags() if self.main else set()
        if branch in self._tags:
            raise InputError(f"--revision: expected a branch, but {branch!r} is a tag.")
        self._head = remote.find(branch) if self.main and branch != DEFAULT_BRANCH else self.main
        start = self._head or self.main  # a new branch starts from the default one
        self.base = HubCommit(remote, start.commit, scratch / "base") if start else None

    def private(self, paths: Collection[str]) -> set[str]:
        return Snapshot(self._manifest, self._root.joinpath).private(paths)

    def require(self, *, parent: str | None, private: bool, public: bool) -> None:
        name = self._remote.repository
        if private and self.main and not self.main.private:
            raise HubError(f"{name}: it is already public. Make it private on the Hub first.")
        if public and self.main and self.main.private:
            raise HubError(
                f"{name}: it is private, and push does not change that. {how_to_publish(name)}"
            )
        found = self.base.commit if self.base else "no commit"
        if parent is not None and not (len(parent) >= 7 and found.startswith(parent)):
            raise HubError(
                f"{name}: expected {self._branch} at {parent}, found {found}. "
                "Look at what was pushed since, then name that commit."
            )

    def check_version(self) -> Iterator[Finding]:
        """Compare with the version's tag, and with `main`, in case a push failed to tag."""
        published = []
        if self.tag in self._tags:
            published.append(self._remote.files(self._remote.head(self.tag).commit))
        if self.base and self.base.version() == self._manifest["version"]:
            published.append(self.base.files)
        if changed := sorted({path for tree in published for path in self._differing(tree)}):
            found = f"other bytes in {', '.join(changed[:3])}{', ...' if changed[3:] else ''}"
            where, expected = f"{MANIFEST}#/version", f"the files of {self.tag}"
            yield broken("push-version", where, expected=expected, found=found)

    def check_compatibility(self) -> Iterator[Finding]:
        """What would break an app of the published bundle. An empty repository has no such app."""
        if not self.base or not any(map(model_folder, self.base.files)):
            return
        try:
            changes = compare(self.base.snapshot(), Snapshot(self._manifest, self._root.joinpath))
            private = self.private(self.base.files)
            breaks = [each for each in changes if is_blocking(each) and each.where not in private]
        except HubError:
            raise
        except (BundleError, FileError) as error:
            breaks = [broken("not-comparable", MANIFEST, str(error))]
        for each in breaks:
            message = f"{each.message} [{each.rule}]"
            yield broken(
                "push-breaking", each.where, message, expected=each.expected, found=each.found
            )

    def changes(self) -> tuple[dict[str, Path], list[str]]:
        tree = self.base.files if self.base else {}
        differing = self._differing(tree)
        ours = {MANIFEST, *self._manifest["files"]}
        uploads = {path: self._root / path for path in differing if path in ours}
        address = self._remote.repository
        address += "" if self._branch == DEFAULT_BRANCH else f"@{self._branch}"
        self._card.write_bytes(update_card(self._existing_card(), self._manifest, address).encode())
        if not self._has_card(tree):
            uploads[CARD] = self._card
        return uploads, [path for path in differing if path not in ours]

    def _existing_card(self) -> str:
        """The card to update: the folder's, else `main`'s, else the staging branch's."""
        if (self._root / CARD).is_file():
            return read_text(self._root / CARD)
        for head in filter(None, (self.main, self._head)):
            commit = HubCommit(self._remote, head.commit, self._card.with_name(head.commit))
            if CARD in commit.files:
                return read_text(commit.fetch(CARD))
        return ""

    def _has_card(self, tree: Mapping[str, RemoteFile]) -> bool:
        return CARD in tree and tree[CARD].matches(self._card)

    def send(
        self, uploads: Mapping[str, Path], removals: list[str], *, private: bool
    ) -> tuple[str, str]:
        """The parent, and the commit that holds the bundle."""
        remote = self._remote
        if CARD in uploads:  # now, since the Hub checks it only after the weights are sent
            remote.check_card(uploads[CARD].read_text(encoding="utf-8"))
        if self.main is None:
            remote.create(private=private)
        start = self._head or self.main or remote.head(DEFAULT_BRANCH)
        if self._head is None and self._branch != DEFAULT_BRANCH:
            remote.branch(self._branch, start.commit)
        commit = (
            self._commit(start.commit, uploads, removals) if uploads or removals else start.commit
        )
        if differing := self._differing(remote.files(commit)):
            raise HubError(
                f"{remote.repository}: {differing[0]} in commit {commit} is not what was "
                "validated. Did it change during the upload? Push again."
            )
        if self._branch == DEFAULT_BRANCH and self.tag not in self._tags:
            remote.tag(self.tag, commit)
        return start.commit, commit

    def _commit(self, parent: str, uploads: Mapping[str, Path], removals: list[str]) -> str:
        message = f"Publish version {self._manifest['version']}"
        try:
            return self._remote.commit(
                self._branch, parent=parent, message=message, uploads=uploads, removals=removals
            )
        except HubError:
            with suppress(HubError):  # the commit may have been made, and only its answer lost
                head = self._remote.head(self._branch, patient=False).commit
                tree = self._remote.files(head)
                if head != parent and self._has_card(tree) and not self._differing(tree):
                    return head
            raise

    def _differing(self, tree: Mapping[str, RemoteFile]) -> list[str]:
        """The paths at which a commit is not this bundle. The model card does not count."""
        hashes = {path: entry["sha256"] for path, entry in self._manifest["files"].items()}
        return sorted(
            path
            for path in {MANIFEST, *hashes, *filter(is_listable, tree)}
            if path not in tree
            or (path not in hashes and path != MANIFEST)
            or not tree[path].matches(self._root / path, hashes.get(path))
        )
