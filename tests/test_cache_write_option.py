"""`--cache-write blend` gives each stateful model the same results, with no slice_update."""

import importlib

import pytest

import bundle_spec
import mlprogram

OPTIONS = {
    "zenz_coreml": {"only": "stateful-fp16", "context": 64},
    "llm_coreml": {"bits": 16, "context": 64, "prefill_length": 8},
    "gemma_ru_coreml": {"compression": "none", "context": 128, "prefill_length": 8},
    "moss_tts_coreml": {},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_a_blended_bundle_is_verified_and_has_no_reported_write(name, tmp_path):
    pytest.importorskip("torch")
    model = importlib.import_module(name)
    bundle = model.build(tmp_path / "b", stand_in=True, cache_write="blend", **OPTIONS[name])
    rules = {finding.rule for finding in bundle_spec.lint(bundle)}
    assert {rule for rule in rules if rule.startswith("state-")} <= {"state-count"}
    assert not rules & {"ane-state-shift", "load-state-output"}
    assert model.verify(bundle).passed


@pytest.mark.parametrize("name", OPTIONS)
def test_another_form_is_refused(name, tmp_path):
    with pytest.raises(mlprogram.InputError, match="expected slice or blend, found 'scatter'"):
        importlib.import_module(name).build(tmp_path / "b", stand_in=True, cache_write="scatter")
