"""A bundle's JSON files, held to the schemas that the runtime was written for."""

import json
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from bundle_spec import BundleError
from bundle_spec.spec import violations
from bundle_spec.strict_json import read_json
from bundle_spec.text_files import MAX_BYTES


def read_checked_json(path: Path, schema: Traversable, *, limit: int = MAX_BYTES) -> Any:
    document = read_json(path, limit=limit)
    for violation in violations(document, json.loads(schema.read_bytes())):
        raise BundleError(f"{path}#{violation.pointer}: {violation.message}.")
    return document
