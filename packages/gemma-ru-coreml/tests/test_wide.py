"""The variant that takes 16 rows a call."""

import shutil

import pytest

import bundle_spec
from gemma_ru_coreml import Pipeline, stand_in

TEXT = " ".join(each.typed for each in stand_in.sentences()[:6])


@pytest.fixture(scope="module")
def alone(toy, tmp_path_factory):
    """A copy that has only the variant's files."""
    copy, manifest = tmp_path_factory.mktemp("wide"), bundle_spec.Session(toy).manifest
    for path in ("bundle.json", *manifest["variants"]["wide"]["paths"]):
        (copy / path).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (toy / path).is_dir() else shutil.copy)(toy / path, copy / path)
    return copy


def proofread(bundle, rows):
    pipeline, calls = Pipeline(bundle, engine="numpy", rows=rows), []
    pipeline._decoder._check_cancelled = lambda: calls.append(1)
    return pipeline.proofread(TEXT), len(calls)


def test_it_proofreads_alone_with_the_same_result_from_far_fewer_calls(toy, alone):
    (expected, steps), (found, calls) = proofread(toy, 1), proofread(alone, 16)
    assert expected.edits
    assert found == expected == proofread(toy, "auto")[0] == proofread(alone, 1)[0]
    assert calls < steps / 2


def test_its_weights_are_no_larger_than_those_of_steps(toy):
    manifest = bundle_spec.Session(toy).manifest

    def size(variant):
        paths = tuple(manifest["variants"][variant]["paths"])
        files = manifest["files"].items()
        return sum(e["size"] for p, e in files if p.startswith(paths) and not p.endswith("mlmodel"))

    assert size("wide") <= size("steps")
