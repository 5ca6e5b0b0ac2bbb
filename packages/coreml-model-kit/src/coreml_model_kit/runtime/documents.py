"""A bundle's JSON files, held to the schemas that the runtime was written for."""

import json
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from bundle_spec import BundleError
from bundle_spec.schema import violations
from bundle_spec.textfile import read_json


def read_checked_json(path: Path, schema: Traversable) -> Any:
    document = read_json(path)
    for violation in violations(document, json.loads(schema.read_bytes())):
        raise BundleError(f"{path}#{violation.pointer}: {violation.message}.")
    return document
