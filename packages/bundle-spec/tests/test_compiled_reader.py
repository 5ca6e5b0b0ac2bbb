"""A `.mlmodelc`, with and without its metadata."""

import json
import shutil

import pytest
import toy_bundle
from bundle_edits import substitute

import mlprogram

SAMPLES = [
    "apple-add-mlmodelc/add_model",
    "silero-vad-fp16/silero-vad-unified-v6.0.0",
    "silero-vad-palette6/unified_palette_6bit",
    "stateful-mlmodelc-text/stateful-fp16",
]


@pytest.fixture
def model(toy, tmp_path):
    toy_bundle.write_compiled(toy / "decode.mlpackage", tmp_path / "a.mlmodelc")
    return tmp_path / "a.mlmodelc"


@pytest.mark.parametrize("sample", SAMPLES)
def test_apples_program_text_gives_what_its_metadata_gives(external_data, tmp_path, sample):
    source, copy = external_data(f"packages/{sample}.mlmodelc"), tmp_path / "a.mlmodelc"
    copy.mkdir()
    shutil.copyfile(source / "model.mil", copy / "model.mil")
    assert mlprogram.describe(copy) == mlprogram.describe(source)


@pytest.mark.parametrize("sample", SAMPLES[1:3])
def test_apples_weights_are_checked_to_their_last_byte(external_data, tmp_path, sample):
    source, copy = external_data(f"packages/{sample}.mlmodelc"), tmp_path / "a.mlmodelc"
    (copy / "weights").mkdir(parents=True)
    for name in ("model.mil", "coremldata.bin"):
        shutil.copyfile(source / name, copy / name)
    (copy / "weights/weight.bin").write_bytes((source / "weights/weight.bin").read_bytes()[:-1])
    with pytest.raises(mlprogram.PackageError, match="a tensor ends at byte"):
        mlprogram.describe(copy, check=True)


def test_without_metadata_each_function_is_read_and_flexible_shapes_stay_open(toy, model):
    (model / "metadata.json").unlink()
    assert mlprogram.describe(model, check=True) == mlprogram.describe(toy / "decode.mlpackage")
    second = """    func other<ios18>(tensor<int32, [1, ?]> ids) [Note = dict<string>(("a"))] {
            tensor<fp32, [2]> a, tensor<fp32, [3]> b = cond(pred = p)
                cond_true() {
                } -> (ids);
        } -> (b);
"""
    substitute(model / "model.mil", "    func main", second + "    func main")
    description = mlprogram.describe(model)
    other = description.functions["other"]
    assert (description.default_function, list(description.functions)) == (
        "main",
        ["other", "main"],
    )
    assert other.inputs == {"ids": mlprogram.Feature(dtype="int32")}
    assert other.outputs == {"b": mlprogram.Feature(dtype="float32", shape=(3,))}


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("uint64(64)", "uint64(128)", "no record starts at byte 128"),
        ("[32, 32]>(", "[32, 64]>(", "expected 4096 bytes"),
        ("@model_path/", "@model_path/../", "leaves the model"),
        ("func main", "func other", "function 'main' has no program"),
    ],
)
def test_a_program_that_does_not_fit_its_files_is_damaged(model, old, new, words):
    substitute(model / "model.mil", old, new)
    with pytest.raises(mlprogram.PackageError, match=words):
        mlprogram.describe(model, check=True)


def test_another_kind_of_model_is_unsupported(model):
    (model / "metadata.json").write_text(
        json.dumps([{"modelType": {"name": "MLModelType_pipeline"}}])
    )
    with pytest.raises(mlprogram.UnsupportedError, match="type pipeline"):
        mlprogram.describe(model)
