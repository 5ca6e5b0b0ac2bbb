"""Checks that each file in schemas/ is a JSON Schema 2020-12."""

import json
from pathlib import Path

from jsonschema import Draft202012Validator

for path in sorted(Path("schemas").glob("*/*.json")):
    print(path, flush=True)
    Draft202012Validator.check_schema(json.loads(path.read_bytes()))
