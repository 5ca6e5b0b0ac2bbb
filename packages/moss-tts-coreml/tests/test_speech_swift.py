"""What speech-swift downloads, reads and sends. A change here breaks the apps that use it.

It also demands the real model's sizes, which the toy lacks: a width of 768, and 16,384 pieces.
"""

import json
import shutil

import numpy as np
import pytest

import mlprogram

GRAPHS = ("GlobalDecoder", "LocalDecoder", "CodecEncoder", "CodecDecoder")


@pytest.fixture(scope="module")
def download(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech-swift")
    for name in ("config.json", "tokenizer_swift.json"):
        shutil.copy(toy / name, folder)
    for name in GRAPHS:
        shutil.copytree(toy / f"{name}.mlmodelc", folder / f"{name}.mlmodelc")
    return folder


def test_its_two_files_have_what_it_checks(download):
    config = json.loads((download / "config.json").read_text("utf-8"))
    fixed = {"model_type": "moss_tts_nano_coreml", "sample_rate": 48000, "channels": 2}
    fixed |= {"samples_per_frame": 3840, "codebooks": 16, "codebook_size": 1024}
    assert fixed.items() <= config.items()
    assert 1 <= config["prefill_limit"] <= min(256, config["context_length"])
    tokenizer = json.loads((download / "tokenizer_swift.json").read_text("utf-8"))
    assert tokenizer.keys() == {"format", "pieces", "precompiled_charsmap"}
    assert tokenizer["format"] == "moss_sentencepiece_bpe_v1"
    assert all(
        each.keys() == {"text", "score", "type"} and each["text"] for each in tokenizer["pieces"]
    )


def test_each_graph_takes_its_calls_and_gives_the_very_shapes_and_dtypes(download):
    config = json.loads((download / "config.json").read_text("utf-8"))
    width, one = config["hidden_size"], np.zeros(1, np.int32)
    rows = (np.ones((1, count, 17), np.int32) for count in (1, 5, config["prefill_limit"]))
    calls = [
        *(
            ("GlobalDecoder", {"input_ids": ids, "position": one}, {"hidden": (1, width)})
            for ids in rows
        ),
        (
            "LocalDecoder",
            {"global_hidden": np.ones((1, width), np.float32), "previous_token": one, "step": one},
            {"text_logits": (1, 2), "audio_logits": (1, 1024)},
        ),
        (
            "CodecDecoder",
            {"codes": np.ones((1, 1, 16), np.int32), "frame": one},
            {"audio": (1, 2, 3840)},
        ),
        (
            "CodecEncoder",
            {"audio": np.ones((1, 2, 3840), np.float32), "frame": one},
            {"codes": (1, 1, 16)},
        ),
    ]
    for graph, inputs, shapes in calls:
        model = mlprogram.load(download / f"{graph}.mlmodelc", engine="numpy")
        outputs, signature = model.predict(inputs, model.make_state()), model.signature
        assert {name: outputs[name].shape for name in shapes} == shapes
        assert [signature.inputs[name].dtype for name in inputs] == [
            x.dtype for x in inputs.values()
        ]
        assert {signature.outputs[name].dtype for name in shapes} == {
            "int32" if graph == "CodecEncoder" else "float32"
        }
