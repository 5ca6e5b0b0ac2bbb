"""A replica of the published bundle: no bundle.json or schemas, and each model in two formats."""

import json
import shutil

import numpy as np
import pytest
from core_ml_double import FakeMac
from omnivoice_support import write_voice

from omnivoice_coreml import Pipeline
from omnivoice_coreml.cli import app

MODELS = ("step", "HiggsAudio2Decoder")
KEYS = {
    *("model", "license", "sample_rate", "samples_per_frame", "codebooks", "audio_vocab"),
    *("mask_id", "guidance_scale", "t_shift", "layer_penalty", "position_temperature"),
    *("quality_steps", "step_buckets", "decoder_frames", "special_tokens", "duration", "voices"),
}


@pytest.fixture
def replica(bundle, tmp_path):
    folder = tmp_path / "omnivoice-coreml-ane"
    for model in MODELS:
        shutil.copytree(bundle / f"{model}.mlpackage", folder / f"{model}.mlpackage")
    shutil.copy(bundle / "tokenizer.json", folder)
    config = json.loads((bundle / "omnivoice.json").read_bytes())
    assert set(config) == KEYS
    (folder / "omnivoice.json").write_text(json.dumps(config | {"voices": ["f1", "rita"]}))
    source = {"kind": "designed", "instruct": "female", "language": "pt", "torch_seed": 3}
    write_voice(folder / "voices", "f1", source=source)
    write_voice(folder / "voices", "rita")
    return folder


def compile_models(mac, replica):
    for model in MODELS:
        shutil.move(mac.compile(replica / f"{model}.mlpackage"), replica / f"{model}.mlmodelc")


def speak(pipeline):
    return pipeline.synthesize("Olá.", voice="rita", language="pt", quality=2).audio


def test_it_speaks_as_our_bundle_does_and_is_left_unchanged(replica, pipeline, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        compile_models(FakeMac(patch, tmp_path), replica)
    before = sorted(replica.rglob("*"))
    published = Pipeline(replica, engine="numpy")
    assert published.voices == ["f1", "rita"]
    np.testing.assert_array_equal(speak(published), speak(pipeline))
    assert sorted(replica.rglob("*")) == before


@pytest.mark.parametrize("has_packages", [True, False])
def test_a_mac_loads_its_compiled_models_without_the_gpu(replica, pipeline, fake_mac, has_packages):
    compile_models(fake_mac, replica)
    for model in () if has_packages else MODELS:
        shutil.rmtree(replica / f"{model}.mlpackage")
    np.testing.assert_allclose(speak(Pipeline(replica)), speak(pipeline), atol=1e-3)
    assert len(fake_mac.compiled) == len(MODELS)
    assert {units for units, _ in fake_mac.loads} == {"CPU_AND_NE"}


def test_compiled_models_alone_speak_on_any_machine(replica, pipeline, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        compile_models(FakeMac(patch, tmp_path), replica)
    for model in MODELS:
        shutil.rmtree(replica / f"{model}.mlpackage")
    np.testing.assert_array_equal(speak(Pipeline(replica, engine="numpy")), speak(pipeline))


def test_adding_a_voice_to_it_asks_for_a_manifest(replica, run_cli):
    result = run_cli(app, "voice", "defaults", replica)
    assert result.code == 2
    assert "bundle.json" in result.err
