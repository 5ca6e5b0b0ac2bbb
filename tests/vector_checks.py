"""What holds for every model's test vectors, and ways to make a host that is wrong."""

import inspect
import json
import re
import textwrap

from manual_pages import ROOT

import bundle_spec
from coreml_model_kit.jobs import DryRun
from coreml_model_kit.jobs.vectors.file import VECTORS, format_vectors


def failed_steps(bundle, vectors):
    """The steps in which the runtime, as it now is, differs from the bundle's vectors."""
    shipped = json.loads((bundle / VECTORS).read_bytes())
    found = json.loads(format_vectors(vectors.compute(DryRun(bundle))))
    return {step for step in shipped | found if shipped.get(step) != found.get(step)}


def miswrite(monkeypatch, function, right, wrong):
    """Change a piece of a function's source, for all who call it."""
    source = textwrap.dedent(inspect.getsource(function))
    assert right in source, f"{function.__name__} has changed: choose another mistake"
    scope = {}
    exec(source.replace(right, wrong), function.__globals__, scope)
    monkeypatch.setattr(function, "__code__", scope[function.__name__].__code__)


def assert_sound(bundle, vectors, page):
    """They are current, small, valid and fit for Codable, and the page names each step."""
    data = (bundle / VECTORS).read_bytes()
    assert data == format_vectors(vectors.compute(DryRun(bundle))).encode()
    assert len(data) < 40_000
    manifest = json.loads((bundle / "bundle.json").read_bytes())
    assert manifest["files"][VECTORS]["schema"] == "schemas/test_vectors.schema.json"
    assert [each for each in bundle_spec.validate(bundle) if VECTORS in each.where] == []

    document, types = json.loads(data), {}
    for place, value in _values("", document):
        assert value is not None, place
        assert not isinstance(value, int) or abs(value) < 2**31, place
        kind = float if type(value) is int else type(value)
        assert types.setdefault(place, kind) is kind, place
    text = (ROOT / f"docs/app/{page}.md").read_text("utf-8")
    named = re.findall(r"`(\w+)`", " ".join(re.findall(r"Steps? (`[^.]*)", text)))
    assert {step for step, cases in document.items() if isinstance(cases, list)} <= set(named)


def _values(place, value):
    yield place, value
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _values(f"{place}/{key}", item)
    elif isinstance(value, list):
        for item in value:
            yield from _values(f"{place}/*", item)
