"""`CHANGELOG.md`: what each version changed for an app. Only its marked blocks are generated."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

from bundle_spec.checks.diff import compare
from bundle_spec.checks.diff.snapshot import HubCommit, Snapshot
from bundle_spec.errors import BundleError
from bundle_spec.hub.remote import DEFAULT_BRANCH, Remote
from bundle_spec.publish.card import END, escape
from bundle_spec.spec.manifest import (
    CHANGELOG,
    Manifest,
    is_under,
    model_folder,
    probe_files,
    read_manifest,
)
from bundle_spec.spec.rules import is_blocking
from bundle_spec.text_files import read_text
from bundle_spec.writing.transaction import edit
from mlprogram import Finding

BEGIN = "<!-- coreml-bundle: begin. `coreml-bundle push --changelog` writes this block. -->"

_BLOCK = re.compile(f"{re.escape(BEGIN)}.*?{re.escape(END)}", re.DOTALL)
# As people write them: "## 1.1.0", "## v1.1.0" or "## [1.1.0] - 2026-01-15".
_HEADING = re.compile(r"^(#{1,6})[^\S\n][^\n]*?(\d+\.\d+\.\d+(?:-[\w.-]*\w)?)", re.MULTILINE)
_MOST_LINES = 40  # in one list


def write_changelog(root: Path, repository: str) -> None:
    """Give the bundle an entry for its version."""
    with TemporaryDirectory() as scratch:
        text = _updated(root, Remote(repository), Path(scratch))
    if text is not None:
        with edit(root) as draft:
            draft.amend_text(CHANGELOG, text)


def update_changelog(text: str, published: str, version: str, entry: str) -> str:
    """`text` with the versions and blocks that only the `published` one has, and with `entry`."""
    line_end = "\r\n" if "\r\n" in (text or published) else "\n"
    text, published = (re.sub("\r\n?", "\n", each) for each in (text, published))
    if not text.strip():
        text = published if published.strip() else "# Changelog\n"
    if not len(_BLOCK.findall(text)) == text.count(BEGIN) == text.count(END):
        raise BundleError(
            f"{CHANGELOG}: expected an end mark after each begin mark of a generated block. "
            "Remove the lone mark and what was generated, and push again."
        )
    for older, place in _sections(published).items():
        if (own := _sections(text).get(older)) is None:
            text = _joined(text, published[place])
        elif (block := _BLOCK.search(published[place])) and BEGIN not in text[own]:
            text = _joined(text[: own.stop], block[0], text[own.stop :])

    if version not in (sections := _sections(text)):
        first = _HEADING.search(text)
        at, level = (first.start(), first[1]) if first else (len(text), "##")
        text = _joined(text[:at], f"{level} {version}", text[at:])
        sections = _sections(text)
    own = sections[version]
    old = _BLOCK.search(text, own.start, own.stop)
    start, end = old.span() if old else (own.stop, own.stop)
    return _joined(text[:start], BEGIN, entry, END, text[end:]).replace("\n", line_end)


def describe_changes(old: Snapshot, new: Snapshot, since: str) -> str:
    left_out = {CHANGELOG, *new.private(old.manifest["files"])}
    findings = [each for each in compare(old, new) if each.where not in left_out]
    breaks = [_line(each) for each in findings if is_blocking(each)]
    before, after = _parts(old.manifest), _parts(new.manifest)
    lists = {
        "Breaks": breaks,
        "Changed settings": [_line(each) for each in findings if not is_blocking(each)],
        "Changed files": [path for path in after if before.get(path, after[path]) != after[path]],
        "New files": [path for path in after if path not in before],
    }
    verdict = "breaks" if breaks else "still works"
    paragraphs = [f"An app written for {escape(since)} {verdict} with this version."]
    for title, lines in lists.items():
        if rest := lines[_MOST_LINES:]:
            lines = [*lines[:_MOST_LINES], f"and {len(rest):,} more"]
        if lines:
            paragraphs += [f"{title}:", "\n".join(f"- {escape(line)}" for line in lines)]
    return "\n\n".join(paragraphs)


def _updated(root: Path, remote: Remote, scratch: Path) -> str | None:
    """The new changelog, or None if this version is published already and so may not change."""
    manifest, head = read_manifest(root), remote.find(DEFAULT_BRANCH)
    base = HubCommit(remote, head.commit, scratch) if head else None
    version, entry = manifest["version"], "The first version."
    if base and (base.version() == version or f"v{version}" in remote.tags()):
        return None
    if base and any(map(model_folder, base.files)):
        since = str(base.version() or f"commit {base.commit[:7]}")
        entry = describe_changes(base.snapshot(), Snapshot(manifest, root.joinpath), since)
    own = read_text(root / CHANGELOG) if (root / CHANGELOG).is_file() else ""
    published = read_text(base.fetch(CHANGELOG)) if base and CHANGELOG in base.files else ""
    return update_changelog(own, published, version, entry)


def _sections(text: str) -> dict[str, slice]:
    """Each version's text, from its heading to the next version's of the same level or above."""
    headings = list(_HEADING.finditer(text))
    headings = [each for each in headings if each[1] <= headings[0][1]]
    ends = [*(heading.start() for heading in headings[1:]), len(text)]
    sections: dict[str, slice] = {}
    for heading, end in zip(headings, ends, strict=False):
        sections.setdefault(heading[2], slice(heading.start(), end))
    return sections


def _joined(*pieces: str) -> str:
    return "\n\n".join(piece.strip("\n") for piece in pieces if piece.strip()) + "\n"


def _parts(manifest: Manifest) -> dict[str, list[str]]:
    """The hashes of each file and of each model as a whole, without probes and schemas."""
    left_out, parts = {CHANGELOG, "schemas", *probe_files(manifest)}, dict[str, list[str]]()
    for path, entry in sorted(manifest["files"].items()):
        if not is_under(path, left_out):
            parts.setdefault(model_folder(path) or path, []).append(entry["sha256"])
    return parts


def _line(finding: Finding) -> str:
    values = f" (was {finding.expected}, now {finding.found})" if finding.expected else ""
    return f"{finding.where}: {finding.message}{values}"
