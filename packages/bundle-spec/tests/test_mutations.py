"""Each part of a valid bundle is broken in turn, and the right rule notices."""

import random
import shutil

import pytest
import toy_bundle
from bundle_edits import load, put, rehash, rules
from bundle_mutations import MUTATIONS

from bundle_spec import validate
from bundle_spec.spec import models
from bundle_spec.spec.rules import VALIDATE


@pytest.fixture(scope="module")
def compiled_toy(toy, tmp_path_factory):
    root = shutil.copytree(toy, tmp_path_factory.mktemp("compiled") / "toy")
    toy_bundle.add_compiled(root)
    return root


@pytest.fixture
def subject(compiled_toy, tmp_path):
    return shutil.copytree(compiled_toy, tmp_path / "toy")


def test_the_bundle_has_no_fault_until_it_is_given_one(subject):
    assert validate(subject) == []
    rehash(subject)
    assert validate(subject) == []


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_fault_breaks_its_rule_with_old_hashes_and_with_new(subject, name):
    mutation = MUTATIONS[name]
    mutation.apply(subject, random.Random(name))
    findings = validate(subject)
    assert mutation.rule in rules(findings)
    assert all(each.where and each.message and str(subject) not in repr(each) for each in findings)

    listed = load(subject)["files"]
    rehash(subject)
    if load(subject)["files"] != listed:
        findings = validate(subject)
    assert rules(findings).isdisjoint({"file-hash", "file-size", "file-missing"})
    assert mutation.rehashed in rules(findings) if mutation.rehashed else findings == []


@pytest.mark.parametrize(
    "name",
    [
        "weights cut in the last blob",
        "weight record damaged",
        "model cut off",
        "compiled weights cut",
        "compiled program cut",
        "compiled program with other names",
    ],
)
def test_a_program_too_large_to_decode_still_has_its_weights_checked(subject, monkeypatch, name):
    monkeypatch.setattr(models, "MAX_DECODED_BYTES", 0)
    assert validate(subject) == []
    MUTATIONS[name].apply(subject, random.Random(name))
    assert "graph-damaged" in rules(validate(subject))


def test_every_rule_has_a_mutation():
    covered = {rule for each in MUTATIONS.values() for rule in (each.rule, each.rehashed)}
    assert set(VALIDATE) - covered == {"manifest-missing", "graph-none", "variant-copy"}


def pointers(value, prefix=""):
    members = value.items() if isinstance(value, dict) else enumerate(value)
    for key, member in members:
        yield (pointer := f"{prefix}/{str(key).replace('/', '~1')}")
        if isinstance(member, dict | list):
            yield from pointers(member, pointer)


@pytest.mark.parametrize("file", ["bundle.json", "probes/handover.json"])
def test_no_value_in_any_place_crashes_the_validator(subject, file):
    generator, original = random.Random(0), (subject / file).read_bytes()
    values = [
        None,
        True,
        -1,
        0,
        10**30,
        0.5,
        "",
        "x",
        "../x",
        "\0",
        "\ud800",
        [],
        [[]],
        {},
        {"": 1},
    ]
    places = [each for each in pointers(load(subject, file)) if ".mlpackage~1" not in each]
    noticed = 0
    for pointer in generator.sample(places, 30):
        put(subject, pointer, generator.choice(values), file)
        noticed += bool(rules(validate(subject, quick=True)) - {"file-size"})
        (subject / file).write_bytes(original)
    assert noticed > 20
