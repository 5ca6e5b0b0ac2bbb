"""`--cache-write blend` reaches the graphs of each model that has a state."""

import importlib
from unittest import mock

import pytest

import bundle_spec
import mlprogram
import zenz_coreml

MODELS = {
    "zenz_coreml": {},
    "llm_coreml": {"bits": 16},
    "gemma_ru_coreml": {"compression": "none"},
    "moss_tts_coreml": {},
}


def test_a_blended_bundle_is_verified_and_has_no_reported_write(tmp_path):
    pytest.importorskip("torch")
    options = {"only": "stateful-fp16", "context": 64, "cache_write": "blend"}
    bundle = zenz_coreml.build(tmp_path / "b", stand_in=True, **options)
    rules = {finding.rule for finding in bundle_spec.lint(bundle)}
    assert {rule for rule in rules if rule.startswith("state-")} == {"state-count"}
    assert zenz_coreml.verify(bundle, positions=256).passed


@pytest.mark.parametrize("name", MODELS)
def test_each_build_hands_the_form_to_its_states_and_refuses_others(name, tmp_path):
    build = importlib.import_module(name).build
    with pytest.raises(mlprogram.InputError, match="expected slice or blend, found 'scatter'"):
        build(tmp_path / "b", stand_in=True, cache_write="scatter")
    blend = "coreml_model_kit.converter.graph.state.State._blend"
    with mock.patch(blend, side_effect=AssertionError("blended")), pytest.raises(match="blended"):
        build(tmp_path / "b", stand_in=True, cache_write="blend", **MODELS[name])
