"""The saved packages, against upstream's recorded outputs and the torch reference."""

import numpy as np
import pytest
from moss_support import PARITY, Graph, decode, encode, frames_of, worst_cosine

import mlprogram
from bundle_spec.metrics import cosine, snr_db
from mlprogram.reader.mlpackage.package import Package
from moss_tts_coreml import Pipeline, reference
from moss_tts_coreml.verify import NEAR_TIE, code_figures

LATE = 470  # through all the small windows, frame 498 still depends on no frame before this

portable = pytest.mark.parametrize("engine", ["numpy", "numpy-fp16", "native"])


def hidden_after(graph, rows, ends):
    calls = zip([0, *ends], ends, strict=False)
    return [graph(input_ids=rows[start:end], position=start)["hidden"] for start, end in calls]


@portable
@pytest.mark.parametrize("case", ["plain", "clone"])
def test_prefill_then_steps(small, golden, case, engine):
    rows, length = golden[f"{case}_rows"], int(golden[f"{case}_prompt_length"])
    graph = Graph(small.bundle, "GlobalDecoder", engine)
    found = hidden_after(graph, rows, range(length, len(rows) + 1))
    assert worst_cosine(found, golden[f"{case}_hidden"][length - 1 :]) >= PARITY


@portable
def test_calls_of_any_length_fill_the_context(small, golden, engine):
    ends = np.cumsum([256, 256, 1, 2, 255, 97, 156, 1]).tolist()
    found = hidden_after(Graph(small.bundle, "GlobalDecoder", engine), golden["long_rows"], ends)
    assert ends[-1] == 1024
    assert worst_cosine(found, golden["long_hidden"][np.subtract(ends, 1)]) >= PARITY


@portable
@pytest.mark.parametrize("case", ["plain", "clone"])
def test_two_whole_local_frames_on_one_state(small, golden, case, engine):
    graph = Graph(small.bundle, "LocalDecoder", engine)
    for frame in range(2):
        hidden = golden[f"{case}_hidden"][golden[f"{case}_prompt_length"] - 1 + frame]
        previous = [0, 9, *golden[f"{case}_greedy_frames"][frame][:-1]]
        first, *others = (
            graph(global_hidden=hidden, previous_token=token, step=step)
            for step, token in enumerate(previous)
        )
        audio = [each["audio_logits"] for each in others]
        assert cosine(first["text_logits"], golden[f"{case}_text_logits"][frame]) >= PARITY
        assert worst_cosine(audio, golden[f"{case}_audio_logits"][frame]) >= PARITY


@portable
def test_the_encoder_gives_upstreams_codes(small, golden, engine):
    codes = encode(small.bundle, golden["codec_audio_in"], engine)
    np.testing.assert_array_equal(codes, golden["codec_codes"])


@portable
def test_streamed_audio_equals_upstreams_whole_decoding(small, golden, engine):
    found = decode(small.bundle, golden["codec_codes"], engine)
    assert worst_cosine(found, frames_of(golden["codec_audio_out"])) >= PARITY
    assert snr_db(found, frames_of(golden["codec_audio_out"])) > 47


@pytest.mark.parametrize("engine", ["numpy", "native"])
def test_the_real_windows(wide, golden, engine):
    tail = decode(wide.graphs, golden["realwin_decode_codes"], engine)[-2:]
    assert worst_cosine(tail, frames_of(golden["realwin_audio_tail"])) >= PARITY

    audio = np.resize(golden["codec_audio_in"].T, (130 * 3840, 2))
    figures = code_figures(encode(wide.graphs, audio.T, engine), *wide.codec.encode(audio))
    assert figures["worst_margin"] < NEAR_TIE
    assert figures["agreement"] > 0.98


def test_frame_500_is_as_exact_as_the_first(toy, toy_sources):
    """Its last stage is at position 16,000, where fp16 would count in eights."""
    _, codec = reference.load(toy_sources.checkpoint, toy_sources.codec)
    codes = np.random.default_rng(0).integers(1024, size=(501, 16))
    audio = frames_of(codec.decode(codes).T)
    assert worst_cosine(decode(toy, codes[LATE:], "numpy-fp16", LATE)[-3:], audio[-3:]) >= PARITY


def test_frame_500_on_upstreams_checkpoint(small):
    codes = np.random.default_rng(0).integers(1024, size=(501, 16))
    audio = small.codec.decode(codes)
    assert worst_cosine(decode(small.bundle, codes), frames_of(audio.T)) >= PARITY
    found = encode(small.bundle, audio[LATE * 3840 :].T, start=LATE)[-3:]
    figures = code_figures(found, *(each[-3:] for each in small.codec.encode(audio)))
    assert figures["worst_margin"] < NEAR_TIE


def test_the_runtime_builds_upstreams_prompt_rows(small, golden):
    prompter = Pipeline(small.bundle, engine="numpy")._prompter
    for n, text in enumerate(golden["texts"].tolist()):
        for case, voice in (("plain", None), ("clone", golden["reference_codes"])):
            np.testing.assert_array_equal(
                prompter.rows(text, voice), golden[f"text{n}_rows_{case}"]
            )


def test_greedy_synthesis_gives_upstreams_frames_and_audio(small, golden):
    pipeline, texts = Pipeline(small.bundle, engine="numpy"), golden["texts"].tolist()
    audio, codes, _ = pipeline.synthesize(texts[0], greedy=True, repetition_penalty=1)
    np.testing.assert_array_equal(codes, golden["plain_greedy_frames"])
    assert cosine(audio[-3840:].T, golden["plain_greedy_audio_tail"]) >= PARITY

    cloned = pipeline.synthesize(texts[1], greedy=True, reference=golden["reference_codes"])
    np.testing.assert_array_equal(cloned.codes, golden["clone_greedy_frames_penalty"])


def test_a_partial_last_frame_is_padded_and_kept(small, golden, tmp_path):
    import soundfile

    soundfile.write(tmp_path / "a.wav", golden["codec_audio_in"][:, :13020].T, 48000, "FLOAT")
    codes = Pipeline(small.bundle, engine="numpy").encode_reference(tmp_path / "a.wav")
    np.testing.assert_array_equal(codes, golden["codec_partial_codes_padded"])


def test_the_contracts_are_the_published_ones(toy):
    width = 48  # the stand-in's
    index = ("int32", (1,))
    audio, codes = ("float32", (1, 2, 3840)), ("int32", (1, 1, 16))
    contracts = {
        "GlobalDecoder": (
            {"input_ids": ("int32", ((1, 1), (1, 256), (17, 17))), "position": index},
            {"hidden": ("float32", (1, width))},
        ),
        "LocalDecoder": (
            {"global_hidden": ("float32", (1, width)), "previous_token": index, "step": index},
            {"text_logits": ("float32", (1, 2)), "audio_logits": ("float32", (1, 1024))},
        ),
        "CodecEncoder": ({"audio": audio, "frame": index}, {"codes": codes}),
        "CodecDecoder": ({"codes": codes, "frame": index}, {"audio": audio}),
    }
    for name, expected in contracts.items():
        saved = mlprogram.describe(toy / f"{name}.mlpackage").functions["main"]
        assert expected == tuple(
            {key: (each.dtype, each.ranges or each.shape) for key, each in features.items()}
            for features in (saved.inputs, saved.outputs)
        )
        assert {state.dtype for state in saved.states.values()} == {"float16"}


@pytest.mark.parametrize(
    ("name", "products"),
    [
        ("GlobalDecoder", "float16"),
        ("LocalDecoder", "float32"),
        ("CodecEncoder", "float32"),
        ("CodecDecoder", "float16"),
    ],
)
def test_precision_is_the_published_one(toy, name, products):
    ops = Package(toy / f"{name}.mlpackage").function("main").body.ops

    def dtypes(*types):
        return {op.outputs[0].type.dtype for op in ops if op.type in types}

    assert dtypes("linear", "matmul") == {products}
    # Each norm reads the residual stream, so that is fp32 too.
    assert dtypes("layer_norm") == dtypes("sin") == dtypes("cos") == {"float32"}
