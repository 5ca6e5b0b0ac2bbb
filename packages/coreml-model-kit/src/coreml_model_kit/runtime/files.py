"""Writing a user's file whole or not at all, and reading an app's config."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from bundle_spec import BundleError, FileError
from bundle_spec.paths import user_path
from bundle_spec.spec import violations
from bundle_spec.strict_json import read_json
from bundle_spec.text_files import MAX_BYTES
from coreml_model_kit.scratch import in_use, remove_abandoned


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """An empty file beside `path`, which takes its place unless the block raises.

    A place that cannot be written is refused before the block runs.
    """
    target = Path(os.path.realpath(user_path(path)))
    if target.exists() and not target.is_file():
        raise FileError(f"{path}: expected a file to write, found a folder or a device.")
    temporary = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned(target.parent.glob(f".{'[0-9a-f]' * 16}.part"))
        temporary.touch()
    except OSError as error:
        raise FileError(f"{path}: cannot be written ({error.strerror}).") from error
    try:
        with in_use(temporary):
            yield temporary
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def read_checked_json(path: Path, schema: Traversable, *, limit: int = MAX_BYTES) -> Any:
    document = read_json(path, limit=limit)
    for violation in violations(document, json.loads(schema.read_bytes())):
        raise BundleError(f"{path}#{violation.pointer}: {violation.message}.")
    return document
