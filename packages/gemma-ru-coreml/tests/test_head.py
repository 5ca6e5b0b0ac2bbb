"""The calibrated int4 head, and what `verify` says when compression does harm."""

import json
import shutil

import numpy as np
import pytest
from gemma_support import CONTEXT, load_upstream, open_decoder, small_config, write_checkpoint
from safetensors.numpy import load_file, save_file

import gemma_ru_coreml
from bundle_spec.metrics import cosine
from coreml_model_kit import converter
from coreml_model_kit.converter.llm import calibration
from gemma_ru_coreml import stand_in
from gemma_ru_coreml.reference import Reference

OPTIONS = {"context": CONTEXT, "prefill_length": 4, "prefill_chunks": "stateful"}


def changed(source, folder, ending, change):
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    (name,) = (name for name in tensors if name.endswith(ending))
    tensors[name] = change(tensors[name].astype(np.float32))
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """As in a trained table, a few columns hold large values that all rows share."""
    folder = tmp_path_factory.mktemp("head")
    plain = write_checkpoint(folder / "plain", small_config("SFSF", num_kv_shared_layers=2))

    def offset(table):
        table[:, :2] += 30 * table.std()
        return table

    return changed(plain, folder / "checkpoint", "embed_tokens.weight", offset)


@pytest.fixture(scope="module")
def built(checkpoint):
    """The default bundle, with the texts and the hidden states that its head was calibrated on."""
    seen, calibrate = {}, converter.Compressor.calibrate

    def watched(self, ids, *arguments, **options):
        calibrate(self, ids, *arguments, **options)
        seen.update(texts=ids.tolist(), hidden=np.concatenate(self.hidden))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(converter.Compressor, "calibrate", watched)
        bundle = gemma_ru_coreml.build(checkpoint.with_name("b"), checkpoint=checkpoint, **OPTIONS)
    return bundle, seen["texts"], seen["hidden"]


def verify(bundle, **options):
    return gemma_ru_coreml.verify(bundle, positions=8, engine="numpy", record=False, **options)


def test_it_is_calibrated_on_upstreams_hidden_states(built, checkpoint):
    bundle, texts, hidden = built
    kept = np.load(bundle / "pruned_vocab/new2old.npy")
    expected = Reference(checkpoint, kept).run(texts[1]).hidden
    assert min(map(cosine, hidden[len(expected) :], expected)) > 0.99999
    record = json.loads((bundle / "compression.json").read_bytes())
    assert record["calibration"]["tokens"] == len(hidden)
    assert record["weights"].pop("lm_head.weight")["form"] == "int4"
    assert {each["form"] for each in record["weights"].values()} == {"pal8"}


def test_its_logits_are_upstreams_with_no_offset_that_a_cap_would_bend(built, checkpoint):
    bundle, _, hidden = built
    expected = hidden[:16] @ load_upstream(checkpoint).lm_head.weight.detach().numpy().T
    steps = open_decoder(bundle, "never").steps
    found = np.concatenate([steps.logits(row[None]) for row in hidden[:16]])
    assert np.abs(expected.mean(1)).mean() > expected.std(1).mean()
    assert np.abs(found - expected).mean() < 0.15 * expected.std(1).mean()
    assert verify(bundle).passed


def test_a_simply_rounded_head_is_blamed(checkpoint, tmp_path, monkeypatch):
    calibrated = converter.head_weight
    monkeypatch.setattr(
        calibration, "head_weight", lambda rows, bits, *_, **__: calibrated(rows, bits)
    )
    bundle = gemma_ru_coreml.build(tmp_path / "b", checkpoint=checkpoint, wide=False, **OPTIONS)
    result = verify(bundle)
    assert not result.passed
    assert [(f.rule, f.cure) for f in result.findings] == [
        ("verify-head", "Build with --head int8.")
    ]


def test_layers_that_differ_are_blamed_and_the_head_is_not(built, checkpoint, tmp_path):
    other = changed(checkpoint, tmp_path / "other", "layers.3.mlp.up_proj.weight", np.negative)
    result = verify(built[0], checkpoint=other)
    assert {finding.rule for finding in result.findings} == {"verify-layers"}
    assert "--compression none" in result.findings[0].cure
    assert any("layers_kl" in finding.found for finding in result.findings)


def test_verify_uses_none_of_the_calibration_sentences():
    from importlib import resources

    lines = (resources.files("gemma_ru_coreml.samples") / "sentences.txt").read_text("utf-8")
    assert not {each.corrected for each in stand_in.sentences()} & set(lines.splitlines())
