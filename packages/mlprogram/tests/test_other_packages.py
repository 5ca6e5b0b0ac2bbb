"""Packages that other people made, and trained models converted by Apple's torch route."""

import csv

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image
from tiny_programs import ct

import mlprogram

SILERO = "packages/silero-vad-fp16"
COMPRESSED_SILERO = [
    "silero-vad-int8/unified_int8",
    "silero-vad-palette4/unified_palette_4bit",
    "silero-vad-palette6/unified_palette_6bit",
    "silero-vad-pruned-int8/unified_pruned_int8",
]


def load(path):
    return mlprogram.load(path, engine="numpy")


def noise_for(model):
    random = np.random.default_rng(0)
    return {name: random.random(each.shape) for name, each in model.signature.inputs.items()}


def test_silero_gives_what_a_mac_recorded_for_silence(external_data):
    folder = external_data(SILERO)
    with (folder / "recorded_on_mac.csv").open() as file:
        recorded = [float(row["unified_prob"]) for row in csv.DictReader(file)][:2]
    model = load(folder / "silero-vad-unified-v6.0.0.mlpackage")
    inputs = {name: np.zeros(each.shape) for name, each in model.signature.inputs.items()}
    for expected in recorded:
        outputs = model.predict(inputs)
        assert outputs["vad_output"].item() == pytest.approx(expected, abs=2e-3)
        inputs |= {name: outputs[f"new_{name}"] for name in ("hidden_state", "cell_state")}


@pytest.mark.parametrize("name", COMPRESSED_SILERO)
def test_compressed_silero_equals_its_decompression_by_coremltools(external_data, tmp_path, name):
    source = external_data(f"packages/{name}.mlpackage")
    copy = tmp_path / "copy.mlpackage"
    for file in filter(lambda path: path.is_file(), source.rglob("*")):  # with write permission
        (copy / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        (copy / file.relative_to(source)).write_bytes(file.read_bytes())
    dense = ct.optimize.coreml.decompress_weights(
        ct.models.MLModel(str(copy), skip_model_load=True)
    )
    model = load(source)
    found, expected = (each.predict(noise_for(model)) for each in (model, load(dense.package_path)))
    for output, value in expected.items():
        assert np.isfinite(value).all()
        assert_allclose(found[output], value, atol=1e-4)


def test_basic_pitch_matches_its_onnx_twin(external_data, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    onnxruntime = pytest.importorskip("onnxruntime")
    folder = external_data("packages/basic-pitch")
    seconds = np.arange(43844) / 22050
    chord = sum(np.sin(2 * np.pi * pitch * seconds) for pitch in (220, 277.2, 329.6)) / 4
    audio = chord + np.random.default_rng(0).normal(0, 0.02, len(chord))
    audio = audio.astype(np.float32).reshape(1, -1, 1)

    outputs = load(folder / "nmp.mlpackage").predict({"input_2": audio})
    twin = onnxruntime.InferenceSession(folder / "twin.onnx", providers=["CPUExecutionProvider"])
    names = [f"StatefulPartitionedCall:{index}" for index in range(3)]
    expected = twin.run(names, {twin.get_inputs()[0].name: audio})
    for name, value in zip(("Identity", "Identity_1", "Identity_2"), expected, strict=True):
        assert_allclose(outputs[name], value, atol=1e-4, rtol=0)
    assert outputs["Identity_1"].max() > 0.5


def test_the_echo_canceller_runs_its_loops_and_lists(external_data):
    model = load(external_data("packages/dtln-aec-128-part1/DTLN_AEC_128_Part1.mlpackage"))
    inputs = noise_for(model)
    mask, states = model.predict(inputs).values()
    assert (mask.shape, states.shape) == ((1, 1, 257), (1, 2, 128, 2))
    assert 0 <= mask.min() < mask.max() <= 1
    assert not np.allclose(model.predict(inputs | {"states_in": states})["Identity"], mask)


def test_a_model_that_is_no_ml_program_is_refused_by_name(external_data):
    with pytest.raises(mlprogram.UnsupportedError, match="found a model of type textClassifier"):
        load(external_data("packages/rules-apple-not-mlprogram/sample.mlpackage"))


def cosine(a, b):
    """Of each row, about its mean, so that a common offset cannot pass for agreement."""
    a, b = (each - each.mean(-1, keepdims=True) for each in (a, b))
    return (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return self.model(*inputs)[0]


def convert(program, folder, **options):
    ct.convert(program, skip_model_load=True, **options).save(str(folder / "model.mlpackage"))
    return load(folder / "model.mlpackage")


@pytest.mark.hub
@torch.no_grad()
def test_trained_resnet_matches_torch(hub_model, tmp_path):
    from transformers import ResNetForImageClassification

    resnet = ResNetForImageClassification.from_pretrained(hub_model("microsoft/resnet-50")).eval()
    coarse = np.random.default_rng(0).integers(0, 256, (14, 14, 3), np.uint8)
    image = Image.fromarray(coarse).resize((224, 224))
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 64 - 2
    expected = resnet(pixels).logits[0].numpy()

    model = convert(
        torch.jit.trace(FirstOutput(resnet).eval(), pixels, check_trace=False),
        tmp_path,
        inputs=[ct.ImageType("image", pixels.shape, scale=1 / 64, bias=[-2, -2, -2])],
        classifier_config=ct.ClassifierConfig(list(range(1000))),
    )
    outputs = model.predict({"image": image})
    assert outputs["classLabel"] == expected.argmax()
    assert cosine(np.array(list(outputs["classLabel_probs"].values())), expected) > 0.999


@pytest.mark.hub
@torch.no_grad()
def test_trained_text_encoder_matches_torch(hub_model, tmp_path):
    from transformers import AutoModel, AutoTokenizer

    folder = hub_model("sentence-transformers/all-MiniLM-L6-v2")
    encoder = AutoModel.from_pretrained(folder).eval()
    texts = ["A package can be tested on any machine.", "No Mac."]
    batch = AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
    ids, mask = batch["input_ids"].int(), batch["attention_mask"].int()
    expected = encoder(ids, mask).last_hidden_state.numpy()

    # coremltools 9.0 converts neither this model's trace nor transformers' own mask builder.
    mask = (mask[:, None, None].repeat(1, 1, ids.shape[1], 1) - 1) * 1e4
    exported = torch.export.export(FirstOutput(encoder).eval(), (ids, mask)).run_decompositions({})
    model = convert(exported, tmp_path)
    inputs = dict(zip(model.signature.inputs, (ids.numpy(), mask.numpy()), strict=True))
    (found,) = model.predict(inputs).values()
    assert cosine(found, expected).min() > 0.999
