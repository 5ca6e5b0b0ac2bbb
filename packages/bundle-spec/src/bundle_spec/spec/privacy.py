"""Which of a folder's files are never published, unless a person asks for them by name."""

import re
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from bundle_spec.errors import FileError
from bundle_spec.spec.files import list_files
from bundle_spec.spec.manifest import (
    File,
    Manifest,
    fold,
    is_inside,
    is_set_aside,
    lineage,
    model_folder,
)
from bundle_spec.text_files import read_text

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

PRIVATE = ".private"
"""Where commands keep what they make from a person's own text, arrays or recordings."""

_KEY_NAME = re.compile(
    r".*\.(pem|key|p8|p12|pfx|ppk|jks|keystore|keychain|mobileprovision|provisionprofile|env)"
    r"|id_(rsa|dsa|ecdsa|ed25519).*|(credentials|secrets?|(hf_)?token)(\.(json|txt|toml|ya?ml))?"
)
_KEY_TEXT = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY")
_BACKUP_NAME = re.compile(r".*(~|\.bak)|#.*#")
_HEAD_BYTES = 4096


def why_private_by_name(relative: str) -> str | None:
    parts = fold(relative).split("/")
    if any(part.startswith(".") for part in parts):
        return "it is hidden"
    if is_set_aside(relative) or _BACKUP_NAME.fullmatch(parts[-1]):
        return "it is a backup"
    return "it may be a key" if _KEY_NAME.fullmatch(parts[-1]) else None


class Privacy:
    """Judges the files under `root`. A `.gitignore` above it does not count: one that names
    `dist/` would hide the whole bundle."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._patterns = cache(self._read_patterns)

    def why_private(self, relative: str) -> str | None:
        """Why a file that a person added looks private, or None if it does not."""
        if reason := why_private_by_name(relative) or self._why_private_by_content(relative):
            return reason
        # A model is judged by its folder, so that a pattern like `*.bin` cannot drop its weights.
        model = model_folder(relative)
        is_ignored = self._is_ignored(model or relative, is_folder=model is not None)
        return "a .gitignore names it" if is_ignored else None

    def publishable(self) -> list[str]:
        """What `init` would list in a folder that has no manifest."""
        return [path for path in list_files(self._root) if not self.why_private(path)]

    def listed_but_private(self, manifest: Manifest) -> dict[str, str]:
        """The listed files that look private, and why. `.gitignore` hides no built file."""
        reasons = {
            path: self.why_private(path)
            if _is_added_by_a_person(entry)
            else why_private_by_name(path)
            for path, entry in manifest["files"].items()
            if is_inside(path)
            and not entry.get("chosen")
            and not _is_written_by_a_tool(path, entry)
        }
        return {path: reason for path, reason in reasons.items() if reason}

    def _why_private_by_content(self, relative: str) -> str | None:
        if not (path := self._root / relative).is_file():
            return None
        try:
            with path.open("rb") as file:
                return "it holds a key" if _KEY_TEXT.search(file.read(_HEAD_BYTES)) else None
        except PermissionError:
            return "it cannot be read"

    def _is_ignored(self, relative: str, *, is_folder: bool) -> bool:
        """As in git: the deepest pattern decides, and nothing in an ignored folder comes back."""
        for path in lineage(relative):
            slash = "/" if is_folder or path != relative else ""
            for folder in [*(f"{each}/" for each in list(lineage(path))[1:]), ""]:
                patterns = self._patterns(folder)
                name = fold(path.removeprefix(folder)) + slash
                verdict = patterns.check_file(name).include if patterns else None
                if verdict:
                    return True
                if verdict is not None:
                    break
        return False

    def _read_patterns(self, folder: str) -> "GitIgnoreSpec | None":
        if not (path := self._root / folder / ".gitignore").is_file():
            return None
        from pathspec import GitIgnoreSpec

        try:
            return GitIgnoreSpec.from_lines(fold(read_text(path)).splitlines())
        except ValueError as error:
            raise FileError(f"{path}: {error}. Correct that line.") from error


def _is_written_by_a_tool(relative: str, entry: File) -> bool:
    """Such as a voice that happens to be called `secret`. Only a tool names a schema."""
    return "schema" in entry and not (entry.get("by_hand") or is_set_aside(relative))


def _is_added_by_a_person(entry: File) -> bool:
    """Spec 1.0 has no `by_hand`, but only a tool names a schema."""
    return entry.get("added", False) and entry.get("by_hand", "schema" not in entry)
