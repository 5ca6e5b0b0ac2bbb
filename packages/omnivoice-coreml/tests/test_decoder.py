"""The saved decoder, and each of its rewrites beside the plain form."""

import math

import numpy as np
import pytest
import torch
from omnivoice_support import HOP, MASK, random_codes, rules, save_graph

import mlprogram
from bundle_spec import Session
from bundle_spec.metrics import snr_db
from coreml_model_kit.converter.graph.tensor import constant, op
from omnivoice_coreml.converter.decoder import Conv, Snake, Upsample
from omnivoice_coreml.runtime.graphs import Graphs, decoder_inputs

PACKAGE = "HiggsAudio2Decoder.mlpackage"


@pytest.fixture(scope="module")
def graphs(bundle, settings):
    return Graphs(Session(bundle, engine="numpy"), settings)


@pytest.fixture(scope="module")
def f32(bundle):
    return mlprogram.load(bundle / PACKAGE, "f32", engine="numpy")


def halves(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float16).astype(np.float32)


def test_it_has_the_published_inputs_and_outputs(bundle):
    functions = mlprogram.describe(bundle / PACKAGE).functions
    assert set(functions) == {"f32", "f96"}
    features = {**functions["f96"].inputs, **functions["f96"].outputs}
    assert {name: (f.dtype, f.shape) for name, f in features.items()} == {
        "codes": ("int32", (1, 8, 96)),
        "frame_mask": ("float16", (1, 96)),
        "audio": ("float32", (1, 96 * HOP)),
    }


@pytest.mark.parametrize(
    ("length", "counts"), [(32, range(1, 33)), (96, [1, 32, 33, 47, 48, 49, 95, 96])]
)
def test_it_reaches_50_db_at_every_length_and_in_the_last_frame(graphs, codec, length, counts):
    for frames in counts:
        codes = random_codes(frames, seed=frames)
        found, expected = graphs.decode(codes, length), codec.decode(codes)
        assert snr_db(found, expected) > 50, frames
        assert snr_db(found[-HOP:], expected[-HOP:]) > 50, frames


def test_the_audio_depends_on_every_codebook(graphs):
    codes = random_codes(8)
    for codebook in range(8):
        changed = codes.copy()
        changed[codebook] = random_codes(8, seed=1)[codebook]
        assert snr_db(graphs.decode(changed), graphs.decode(codes)) < 45


def test_padding_may_hold_anything_and_comes_out_silent(f32):
    inputs = decoder_inputs(32, random_codes(20))
    audio = f32.predict(inputs)["audio"]
    inputs["codes"][..., 20:] = MASK
    np.testing.assert_array_equal(f32.predict(inputs)["audio"], audio)
    assert not audio[:, 20 * HOP :].any()


def test_without_the_mask_padding_spoils_the_last_frame(f32, codec):
    codes = random_codes(20)
    audio = f32.predict(decoder_inputs(32, codes) | {"frame_mask": np.ones((1, 32))})["audio"]
    assert snr_db(audio[0, 19 * HOP : 20 * HOP], codec.decode(codes)[-HOP:]) < 40


def test_a_window_with_ten_frames_on_each_side_equals_the_whole(graphs):
    """Too little context clicks: https://github.com/0xShug0/audio.cpp/issues/429"""
    codes = random_codes(96)
    whole = graphs.decode(codes)[40 * HOP : 50 * HOP]

    def window(context):
        return graphs.decode(codes[:, 40 - context : 50 + context])[context * HOP :][: 10 * HOP]

    assert snr_db(window(10), whole) > 75
    assert snr_db(window(1), whole) < 60


def test_it_has_no_fault_in_fp16(bundle, codec):
    codes, trace = random_codes(27), mlprogram.Trace()
    audio = mlprogram.load(bundle / PACKAGE, trace=trace).predict(decoder_inputs(32, codes))[
        "audio"
    ]
    assert not trace.faults
    assert snr_db(audio[0, : 27 * HOP], codec.decode(codes)) > 40


@pytest.mark.parametrize("stride", [2, 3, 4, 5, 8])
def test_polyphase_equals_a_transposed_convolution(tmp_path, stride):
    weight, bias, x = halves(3, 2, 2 * stride), halves(2), halves(1, 3, 2, 6, seed=1)
    layer = Upsample(weight, bias, "test")
    package = save_graph(tmp_path / "a.mlpackage", lambda x: layer(x, 1), x=x.shape)
    found = mlprogram.load(package, engine="numpy").predict({"x": x})["y"]
    expected = torch.nn.functional.conv_transpose1d(
        *map(torch.tensor, (x.reshape(1, 3, -1), weight, bias)),
        stride=stride,
        padding=math.ceil(stride / 2),
        output_padding=stride % 2,
    )
    np.testing.assert_allclose(found.reshape(1, 2, -1), expected, rtol=1e-3, atol=1e-5)


def test_folded_rows_pass_the_lint_and_equal_one_long_row_which_does_not(tmp_path):
    layer, x = Conv(halves(2, 2, 7), halves(2), "test", dilation=9), halves(1, 2, 2, 16 * HOP)

    def plain(x):
        weight, bias = constant(layer.weight), constant(layer.bias)
        return op("conv", x=x, weight=weight, bias=bias, dilations=[1, 9], pad_type="same")

    folded = save_graph(tmp_path / "folded.mlpackage", lambda x: layer(x, 1), x=x.shape)
    long = save_graph(tmp_path / "long.mlpackage", plain, x=(1, 2, 1, 32 * HOP))
    assert not rules(mlprogram.lint(folded, neural_engine=True))
    assert rules(mlprogram.lint(long, neural_engine=True)) == {"ane-axis-limit"}
    found = mlprogram.load(folded, engine="numpy").predict({"x": x})["y"]
    expected = mlprogram.load(long, engine="numpy").predict({"x": x.reshape(1, 2, 1, -1)})["y"]
    np.testing.assert_allclose(found.ravel(), expected.ravel(), rtol=1e-3, atol=1e-5)


class TestSnake:
    """NaN from a tiny alpha became a silent file: https://github.com/jundot/omlx/issues/2934"""

    ALPHA = np.float32([4e-7, -4e-7, 0, 1e-4, -0.03, 0.7, -1.9]).reshape(1, -1, 1, 1)
    X = 4 * halves(1, 7, 1, 64)

    def run(self, tmp_path, forward):
        package = save_graph(tmp_path / "a.mlpackage", forward, x=self.X.shape)
        found = mlprogram.load(package, trace=(trace := mlprogram.Trace())).predict({"x": self.X})
        return found["y"], rules([*trace.faults, *mlprogram.lint(package)])

    def test_the_rewrite_is_right_in_fp16(self, tmp_path):
        found, broken = self.run(tmp_path, Snake(self.ALPHA, "test"))
        expected = self.X + np.sin(self.ALPHA * self.X) ** 2 / (self.ALPHA + 1e-9)
        np.testing.assert_allclose(found, expected, rtol=3e-3, atol=3e-3)
        assert not broken

    @pytest.mark.filterwarnings("ignore:overflow")
    def test_the_plain_form_is_not_finite(self, tmp_path):
        def plain(x):
            wave = op("sin", x=x * self.ALPHA)
            return x + wave * wave * (1 / (self.ALPHA + 1e-9))

        found, broken = self.run(tmp_path, plain)
        assert not np.isfinite(found).all()
        assert "fp16-infinite-weight" in broken
