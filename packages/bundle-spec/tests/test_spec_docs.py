"""The schemas and the documents say what the code does.

Run this file with Python to write the rule tables of docs/reference/validation-rules.md again.
"""

import hashlib
import json
import re
from pathlib import Path
from typing import get_type_hints

import pytest
from jsonschema import Draft202012Validator
from manual_pages import ROOT, blocks
from referencing import Registry

from bundle_spec.spec import manifest, rules

RULES_PAGE = ROOT / "docs/reference/validation-rules.md"


def stock_validator(name):
    """With an empty registry, so that it could fetch nothing."""
    schema = json.loads((ROOT / f"schemas/bundle/{name}.schema.json").read_bytes())
    return Draft202012Validator(schema, registry=Registry())


def with_current_tables(text):
    def table(match):
        lines = ["| Rule | Severity | Broken when |", "|---|---|---|"]
        for id, rule in getattr(rules, match[1]).items():
            lines.append(f"| `{id}` | {rule.severity} | {rule.broken_when}. |")
        return "\n".join([f"<!-- rules: {match[1]} -->", *lines, "<!-- end -->"])

    return re.sub(r"<!-- rules: (\w+) -->.*?<!-- end -->", table, text, flags=re.DOTALL)


@pytest.mark.parametrize("path", sorted(ROOT.glob("schemas/*/*.json")), ids=lambda path: path.name)
def test_every_schema_is_json_schema_2020_12(path):
    schema = json.loads(path.read_bytes())
    assert schema["$schema"] == Draft202012Validator.META_SCHEMA["$id"]
    Draft202012Validator.check_schema(schema)


def test_a_stock_validator_accepts_a_written_bundle(toy):
    stock_validator("bundle").validate(json.loads((toy / "bundle.json").read_bytes()))
    stock_validator("probe").validate(json.loads((toy / "probes/handover.json").read_bytes()))


@pytest.mark.parametrize(
    "name",
    [
        "Manifest",
        "License",
        "Source",
        "File",
        "Variant",
        "Graph",
        "Function",
        "Feature",
        "Waiver",
        "Place",
        "Bucket",
        "Tensor",
        "Link",
        "Sidecar",
        "Tokenizer",
        "Verification",
        "Comparison",
        "Figure",
        "Replay",
    ],
)
def test_the_types_the_schema_and_the_prose_have_the_same_fields(name):
    schema, type = stock_validator("bundle").schema, getattr(manifest, name)
    definition = schema if name == "Manifest" else schema["$defs"][name.lower()]
    assert set(definition["properties"]) == set(get_type_hints(type))
    assert set(definition.get("required", [])) == type.__required_keys__
    prose = (ROOT / "docs/app/spec.md").read_text("utf-8")
    assert [
        key for key in definition["properties"] if not re.search(f'[`"]{key}[`":]', prose)
    ] == []


def test_the_examples_in_the_spec_fit_the_schemas():
    whole, *parts, probe = map(json.loads, blocks(ROOT / "docs/app/spec.md", "json"))
    for part in [{}, *parts]:
        assert part.keys() <= get_type_hints(manifest.Manifest).keys()
        stock_validator("bundle").validate(whole | part)
    stock_validator("probe").validate(probe)


def test_the_digest_is_as_the_spec_describes_it(toy):
    written = json.loads((toy / "bundle.json").read_bytes())
    tested = [*written["sidecars"], *written["tokenizers"]]
    tested += [path for path in written["files"] if ".mlpackage/" in path]
    lines = (f"{hashlib.sha256((toy / p).read_bytes()).hexdigest()}  {p}\n" for p in sorted(tested))
    assert hashlib.sha256("".join(lines).encode()).hexdigest() == written["verification"]["digest"]


def test_the_rule_tables_are_current():
    text = RULES_PAGE.read_text("utf-8")
    assert text == with_current_tables(text), (
        f"run: PYTHONPATH=tests python {Path(__file__).relative_to(ROOT)}"
    )
    assert all(f"`{id}`" in text for id in rules.VALIDATE | rules.REPLAY | rules.DIFF | rules.PUSH)


if __name__ == "__main__":
    RULES_PAGE.write_text(with_current_tables(RULES_PAGE.read_text("utf-8")), "utf-8")
