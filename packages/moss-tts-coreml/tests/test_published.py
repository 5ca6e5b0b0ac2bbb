"""A replica of the published bundle: compiled graphs, a config of its own, and no bundle.json."""

import json
import shutil

import numpy as np
import pytest

import mlprogram
from moss_tts_coreml import Pipeline

GRAPHS = ("GlobalDecoder", "LocalDecoder", "CodecEncoder", "CodecDecoder")


@pytest.fixture
def published(toy, fake_mac, tmp_path):
    folder = tmp_path / "MOSS-TTS-Nano-100M-CoreML"
    for name in GRAPHS:
        shutil.copytree(fake_mac.compile(toy / f"{name}.mlpackage"), folder / f"{name}.mlmodelc")
    shutil.copy(toy / "tokenizer.model", folder)
    # Only the keys that the Swift SDK reads are known. The others may be anything.
    config = json.loads((toy / "config.json").read_text())
    config |= {"graphs": ["other"], "special_tokens": None, "sources": "other"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_it_speaks_and_clones_on_a_mac(published, fake_mac, pipeline, recording):
    request = {"reference": recording, "text_temperature": 100, "seed": 2}
    audio, codes, report = Pipeline(published).synthesize("Hello.", **request)
    expected = pipeline.synthesize("Hello.", **request)
    np.testing.assert_array_equal(codes, expected.codes)
    np.testing.assert_array_equal(audio, expected.audio)
    assert report.engine == "coreml"
    assert [units for units, _ in fake_mac.loads] == ["CPU_ONLY"] * 4


def test_compute_units_may_be_spelled_as_on_the_model_card(published, fake_mac):
    Pipeline(published, compute_unit="CPU_AND_GPU")
    assert [units for units, _ in fake_mac.loads] == ["CPU_AND_GPU"] * 3
    for options in ({"compute_unit": "GPU"}, {"compute_unit": "ALL", "compute_units": "all"}):
        with pytest.raises(mlprogram.InputError, match="CPU_ONLY"):
            Pipeline(published, **options)


def test_it_speaks_and_clones_on_any_machine(published, pipeline, recording):
    request = {"reference": recording, "text_temperature": 100, "seed": 2}
    audio, _, report = Pipeline(published, engine="numpy").synthesize("Hello.", **request)
    np.testing.assert_array_equal(audio, pipeline.synthesize("Hello.", **request).audio)
    assert report.engine == "numpy"
