"""The saved packages, against the recorded outputs of mlx-audio. It needs no third-party data."""

import moss_recording as case
import numpy as np
import pytest
from moss_support import PARITY, Graph, copy, decode, edit_json, encode, worst_cosine
from safetensors.numpy import load_file, save_file

import moss_tts_coreml
from mlprogram.reader.mlpackage.package import Package

portable = pytest.mark.parametrize("engine", ["numpy", "numpy-fp16", "native"])


@pytest.fixture(scope="module")
def recorded():
    return dict(np.load(case.RECORDING))


@pytest.fixture(scope="module")
def inputs():
    return case.make_inputs()


@pytest.fixture(scope="module")
def sources(recorded, tmp_path_factory):
    case.write_checkpoints(folder := tmp_path_factory.mktemp("recorded"))
    if changed := case.changed_since(recorded, folder):
        pytest.fail(
            f"The recording is of other checkpoints or inputs: {changed[0]} has changed "
            f"({len(changed)} in all). The converter is not at fault. Run `{case.RECORD_AGAIN}`."
        )
    return folder


@pytest.fixture(scope="module")
def bundle(sources, tmp_path_factory):
    out = tmp_path_factory.mktemp("built") / "bundle"
    return moss_tts_coreml.build(out, checkpoint=sources / "tts", codec=sources / "codec")


def assert_matches(found, expected):
    """Both: [calls, ...]. A cosine alone would miss a wrong scale."""
    assert worst_cosine(found, expected) >= PARITY
    error = np.linalg.norm(np.subtract(found, expected)) / np.linalg.norm(expected)
    assert error < 0.003


@portable
def test_the_global_decoder_in_calls_of_any_length(bundle, inputs, recorded, engine):
    graph, ends = Graph(bundle, "GlobalDecoder", engine), case.CALL_ENDS.tolist()
    found = [
        graph(input_ids=inputs["rows"][start:end], position=start)["hidden"]
        for start, end in zip([0, *ends], ends, strict=False)
    ]
    assert_matches(found, recorded["hidden"])


@portable
def test_the_local_decoder_over_two_frames(bundle, recorded, engine):
    graph = Graph(bundle, "LocalDecoder", engine)
    for n, (hidden, frame) in enumerate(
        zip(recorded["frame_hidden"], recorded["frames"], strict=True)
    ):
        first, *others = (
            graph(global_hidden=hidden, previous_token=token, step=step)
            for step, token in enumerate([0, 9, *frame[:-1]])
        )
        audio = np.array([each["audio_logits"] for each in others])
        assert_matches([first["text_logits"]], [recorded["text_logits"][n]])
        assert_matches(audio[case.KEPT], recorded["audio_logits"][n])


@portable
def test_the_codec_encoder(bundle, inputs, recorded, engine):
    np.testing.assert_array_equal(encode(bundle, inputs["audio"], engine), recorded["codes"])


@portable
def test_the_codec_decoder(bundle, inputs, recorded, engine):
    found = decode(bundle, inputs["codes"], engine)
    assert_matches(found[case.KEPT], recorded["audio"].swapaxes(0, 1))


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("GlobalDecoder", "TANH_APPROXIMATION"),
        ("LocalDecoder", "TANH_APPROXIMATION"),
        ("CodecEncoder", "EXACT"),
        ("CodecDecoder", "EXACT"),
    ],
)
def test_the_form_of_gelu(bundle, name, mode):
    """The outputs cannot show it: the two forms differ by less than the fp16 caches round off."""
    ops = Package(bundle / f"{name}.mlpackage").function("main").body.ops
    constants = {op.outputs[0].name: op.inputs["val"][0] for op in ops if op.type == "const"}
    modes = [constants[op.inputs["mode"][0]] for op in ops if op.type == "gelu"]
    assert {each.read().item() for each in modes} == {mode}


def test_a_changed_checkpoint_is_noticed(sources, recorded, tmp_path):
    folder = copy(sources, tmp_path / "sources")
    edit_json(folder / "tts/config.json", lambda c: c["gpt2_config"].update(rope_base=5001.0))
    tensors = load_file(path := folder / "codec/model.safetensors")
    tensors["quantizer.input_proj.bias"][3] += 0.001
    del tensors["quantizer.output_proj.bias"]
    save_file(tensors, path)
    assert case.changed_since(recorded, folder) == [
        "codec/quantizer.input_proj.bias",
        "codec/quantizer.output_proj.bias",
        "tts/config.json",
    ]
