"""`--bits`: the calibrated compression that chat models have."""

import json
import re

import numpy as np
import pytest
from gemma_support import CONTEXT, small_config, write_checkpoint

import bundle_spec
import gemma_ru_coreml
from coreml_model_kit.converter import Forward, Gemma4, Past
from coreml_model_kit.defaults import read_size
from gemma_ru_coreml import stand_in
from gemma_ru_coreml.cli import app
from gemma_ru_coreml.converter.config import Config
from gemma_ru_coreml.reference import Reference
from mlprogram import InputError

OPTIONS = {"context": CONTEXT, "prefill_length": 4, "prefill_chunks": "stateful", "wide": False}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    config = small_config("SFSFSF", num_kv_shared_layers=2)
    return write_checkpoint(tmp_path_factory.mktemp("bits") / "checkpoint", config)


def layers_kl(bundle):
    result = gemma_ru_coreml.verify(bundle, positions=CONTEXT, engine="numpy", record=False)
    (steps,) = (row for row in result.comparisons if row["subject"] == "steps")
    return steps["figures"]["layers_kl"]["value"]


def test_the_graphs_code_run_in_numpy_is_upstream_with_and_without_a_cache(checkpoint):
    config = Config.read(checkpoint)
    forward = Forward(Gemma4(config, config.open_weights(checkpoint)))
    ids = np.random.default_rng(0).integers(config.vocab_size, size=(2, 3 * config.sliding_window))
    upstream = Reference(checkpoint, np.arange(config.vocab_size))
    expected = np.stack([upstream.run(text.tolist()).hidden for text in ids])
    np.testing.assert_allclose(forward.hidden(ids), expected, atol=2e-3)
    forward.hidden(ids[:, :-3], past=(past := Past(ids.shape[1])))
    np.testing.assert_allclose(forward.hidden(ids[:, -3:], past=past), expected[:, -3:], atol=2e-3)


def test_more_bits_come_closer_to_upstream_and_the_files_say_their_form(
    checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setattr("gemma_ru_coreml.samples._PROMPTS", 9)  # plenty for so narrow a model
    errors = []
    for bits, form in ((4, "pal4"), (6, "mixed"), (8, "int8")):
        bundle = gemma_ru_coreml.build(tmp_path / form, checkpoint=checkpoint, bits=bits, **OPTIONS)
        assert bundle_spec.validate(bundle) == []
        assert (bundle / f"decode_dec1_s{CONTEXT}_v2_{form}.mlpackage").is_dir()
        record = json.loads((bundle / "compression.json").read_bytes())
        assert (record["bits"], record["calibration"]["source"]) == (bits, "self")
        assert record["weights"]["lm_head.weight"]["form"] == "int8"
        errors.append(layers_kl(bundle))
    assert errors[0] > 4 * errors[1]
    assert errors[1] > 1.5 * errors[2]  # a smaller step, since 8 bits are not fitted as 6 are


def test_a_size_counts_each_package_that_holds_a_matrix(tmp_path):
    config = small_config("SFSF", num_kv_shared_layers=1, intermediate_size=2048)
    checkpoint = write_checkpoint(tmp_path / "checkpoint", config)
    options = OPTIONS | {"checkpoint": checkpoint, "calibration": "none"}
    with pytest.raises(InputError, match="the least is") as refusal:
        gemma_ru_coreml.build(tmp_path / "b", size="1kB", **options)
    size = read_size(re.search(r"least is (\S+);", str(refusal.value))[1], None) + 1_000_000
    bundle = gemma_ru_coreml.build(tmp_path / "b", size=size, **options)
    assert size - 300_000 < sum(p.stat().st_size for p in bundle.rglob("*") if p.is_file()) <= size
    assert 3.5 < json.loads((bundle / "compression.json").read_bytes())["bits"] < 8
    assert bundle_spec.validate(bundle) == []


def test_the_trained_stand_in_still_proofreads_at_five_bits(pipeline, tmp_path):
    bundle = gemma_ru_coreml.build(tmp_path / "b", stand_in=True, bits=5, context=128)
    assert gemma_ru_coreml.verify(bundle, positions=8).passed
    sentence = next(each for each in stand_in.sentences() if each.typed != each.corrected)
    found = gemma_ru_coreml.Pipeline(bundle).proofread(sentence.typed)
    assert found.edits
    assert found == pipeline.proofread(sentence.typed)


def test_a_file_to_calibrate_on_leaves_only_its_digest(checkpoint, tmp_path):
    (text := tmp_path / "text.txt").write_text("Кошка купила пирог. " * 200, "utf-8")
    options = OPTIONS | {"bits": 4, "calibration": text}
    bundle = gemma_ru_coreml.build(tmp_path / "b", checkpoint=checkpoint, **options)
    assert json.loads((bundle / "compression.json").read_bytes())["calibration"]["source"] == "file"
    assert not list(bundle.rglob("calibration_ids.npy"))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--bits", 2], "from 3 to 8, or 16"),
        (["--size", "1GB", "--compression", "none"], "not both"),
        (["--bits", 4, "--compression", "none"], "not both"),
        (["--calibration", "none"], "needs --bits"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, said, run_cli, tmp_path):
    result = run_cli(app, "build", "--stand-in", "--out", tmp_path / "b", *options)
    assert (result.code, said in result.err, (tmp_path / "b").exists()) == (2, True, False)
