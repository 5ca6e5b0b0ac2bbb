import importlib.util
import shutil
import warnings

import pytest
from omnivoice_support import BOSON_TEXT, build, change_tensors, write_voice

import omnivoice_coreml
from omnivoice_coreml import stand_in
from omnivoice_coreml.runtime.bundle import Settings


def _sharpen(tensors):
    """Even attention and flat logits would hide a small fault."""
    for name, array in tensors.items():
        if name.endswith(("q_norm.weight", "audio_heads.weight")):
            array *= 2.5


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The stand-in's weights, which are all random, as a user's own checkpoint."""
    folder = tmp_path_factory.mktemp("omnivoice") / "check point"
    stand_in.write_checkpoint(folder)
    change_tensors(folder, _sharpen)
    (folder / "audio_tokenizer/LICENSE").write_text(BOSON_TEXT)
    return folder


@pytest.fixture(scope="session")
def bundle(checkpoint):
    """Two buckets, and the voice `rita`. Tests that change it take `copy`."""
    voices = write_voice(checkpoint.parent / "voices", "rita").parent
    out = checkpoint.with_name("bundle")
    return build(out, checkpoint=checkpoint, buckets=[32, 96], voices=voices)


@pytest.fixture
def copy(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "пакет 声")


@pytest.fixture(scope="session")
def settings(bundle):
    return Settings.read(bundle)


@pytest.fixture(scope="session")
def pipeline(bundle):
    return omnivoice_coreml.Pipeline(bundle, engine="numpy", max_loaded=4)


@pytest.fixture(scope="session")
def reference(checkpoint):
    from omnivoice_coreml.reference.model import Model

    return Model(checkpoint)


@pytest.fixture(scope="session")
def codec(checkpoint):
    from omnivoice_coreml.reference.codec import Codec

    return Codec(checkpoint)


@pytest.fixture(scope="session")
def omnivoice():
    """Upstream's package."""
    if not all(map(importlib.util.find_spec, ("omnivoice", "pydub"))):
        pytest.skip("needs `uv pip install --no-deps omnivoice==0.2.1 pydub==0.25.1`")
    from omnivoice_coreml.reference.torchaudio_double import import_without_torchaudio

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pydub looks for ffmpeg
        return import_without_torchaudio("omnivoice")


@pytest.fixture(scope="session")
def upstream(omnivoice, checkpoint, codec):
    """Upstream's model. `train` leaves out the step that needs accelerate, done here by hand."""
    import transformers

    model, loading = omnivoice.OmniVoice.from_pretrained(
        str(checkpoint), train=True, output_loading_info=True
    )
    assert not loading["missing_keys"]
    assert not loading["unexpected_keys"]
    model.text_tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    model.audio_tokenizer, model.sampling_rate = codec.model, 24_000
    model.duration_estimator = omnivoice.utils.duration.RuleDurationEstimator()
    return model.eval()
