from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from moss_support import copy, edit_json, use_real_windows

import moss_tts_coreml
from moss_tts_coreml import reference, stand_in


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """The stand-in's bundle. Copy it to change it."""
    return moss_tts_coreml.build(tmp_path_factory.mktemp("toy") / "bundle", stand_in=True)


@pytest.fixture(scope="session")
def toy_sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    stand_in.write_checkpoint(folder / "tts")
    stand_in.write_codec(folder / "codec")
    return SimpleNamespace(checkpoint=folder / "tts", codec=folder / "codec")


@pytest.fixture(scope="session")
def pipeline(toy):
    return moss_tts_coreml.Pipeline(toy, engine="numpy")


@pytest.fixture(scope="session")
def recording(tmp_path_factory):
    """Three and a half frames of stereo noise."""
    path = tmp_path_factory.mktemp("voice") / "мой голос.wav"
    soundfile.write(path, np.random.default_rng(0).uniform(-0.5, 0.5, (13440, 2)), 48000)
    return path


@pytest.fixture(scope="session")
def golden(external_data):
    """Upstream's own outputs for the two small checkpoints of `small`."""
    return dict(np.load(external_data("moss/golden.npz")))


@pytest.fixture(scope="session")
def small(external_data, tmp_path_factory):
    """Checkpoints that upstream's code saved, their torch reference, and their bundle."""
    sources = {
        "checkpoint": external_data("moss/tiny-tts"),
        "codec": external_data("moss/tiny-codec"),
    }
    speech, codec = reference.load(*sources.values())
    bundle = moss_tts_coreml.build(tmp_path_factory.mktemp("small") / "bundle", **sources)
    return SimpleNamespace(speech=speech, codec=codec, bundle=bundle)


@pytest.fixture(scope="session")
def wide(external_data, tmp_path_factory):
    """The small codec with the real windows: its torch reference, and a folder with its graphs."""
    from coreml_model_kit.converter.graph.package import save_package
    from moss_tts_coreml.converter.codec import codec_decoder, codec_encoder

    folder = copy(external_data("moss/tiny-codec"), tmp_path_factory.mktemp("wide") / "codec")
    edit_json(folder / "config.json", use_real_windows)
    _, codec = reference.load(external_data("moss/tiny-tts"), folder)
    weights = {name: tensor.numpy() for name, tensor in codec.weights.items()}
    save_package(folder / "CodecEncoder.mlpackage", codec_encoder(codec.config, weights))
    save_package(folder / "CodecDecoder.mlpackage", codec_decoder(codec.config, weights))
    return SimpleNamespace(codec=codec, graphs=folder)
