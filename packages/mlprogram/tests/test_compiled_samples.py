"""The reader and the portable compiler, against what Apple's compiler wrote for other people."""

import json
import re

import numpy as np
import pytest
from compiled_checks import assert_like_apples, assert_same_bits, random_inputs, reprinted

import mlprogram
from mlprogram.reader.mlmodelc.parser import ProgramText
from mlprogram.reader.mlpackage.package import Package
from mlprogram.writer.metadata import metadata, summarize
from mlprogram.writer.model import compiled_files, description_file, write_compiled
from mlprogram.writer.printer import Printer
from mlprogram.writer.provenance import program_differences
from mlprogram.writer.rewrites import rewritten

PAIRS = [
    *(f"compiled/pair-silero-256ms-{each}" for each in ("fp16", "palette2", "pruned-int8")),
    *(f"packages/silero-vad-{each}" for each in ("fp16", "int8", "palette4", "palette6")),
    "packages/silero-vad-pruned-int8",
]
ALONE = [
    *(f"compiled/fluidaudio-{each}" for each in ("argmax", "token-duration", "transpose")),
    "compiled/silero-v5",
    "packages/apple-add-mlmodelc",
]


@pytest.fixture
def sample(external_data):
    def find(folder, suffix="mlmodelc"):
        (path,) = external_data(folder).glob(f"*.{suffix}")
        return path

    return find


@pytest.fixture
def every(external_data):
    roots = [external_data("compiled"), external_data("packages")]
    return lambda pattern: sorted(path for root in roots for path in root.rglob(pattern))


def test_every_program_prints_back_to_its_bytes(every):
    programs = every("model.mil")
    assert len(programs) >= 36
    for path in programs:
        assert reprinted(ProgramText.read(path)) == path.read_text().removesuffix("\n"), path


@pytest.mark.parametrize("folder", PAIRS)
def test_apples_model_gives_its_packages_bits_and_ours_has_its_files(sample, tmp_path, folder):
    package, apples = sample(folder, "mlpackage"), sample(folder)
    assert_same_bits(package, apples)
    assert mlprogram.describe(apples, check=True) == mlprogram.describe(package)
    write_compiled(package, ours := tmp_path / apples.name)
    assert_like_apples(ours, apples)
    assert list(program_differences(package, apples)) == []


def test_a_conformer_without_its_weights_prints_as_apple_printed_it(sample, tmp_path):
    folder = "compiled/pair-parakeet-encoder"
    apples, package = sample(folder), Package(sample(folder, "mlpackage"), weights="unread")
    for name, data in compiled_files(package, apples.stem).items():
        if (apples / name).exists():
            (tmp_path / name).write_bytes(data)
    assert_like_apples(tmp_path, apples)


def test_another_compression_of_the_same_network_is_another_program(sample):
    package = sample("packages/silero-vad-palette4", "mlpackage")
    ((function, found),) = program_differences(package, sample("packages/silero-vad-palette6"))
    assert function == "main"
    assert "constexpr_lut_to_dense" in found


@pytest.mark.parametrize("engine", ["numpy", "numpy-fp16", "native"])
@pytest.mark.parametrize("folder", ALONE)
def test_a_model_with_no_package_runs(sample, folder, engine):
    model = mlprogram.load(sample(folder), engine=engine)
    inputs = random_inputs(model.signature)
    outputs = model.predict(inputs)
    assert outputs.keys() == model.signature.outputs.keys()
    assert all(np.isfinite(each).all() for each in outputs.values())
    if "argmax" in folder:
        assert outputs["index"] == inputs["logits"].astype(np.float16).argmax()


def test_every_description_and_summary_is_written_again_from_what_was_read(every):
    models = [path.parent for path in every("coremldata.bin") if path.parent.suffix]
    assert len(models) >= 15
    for path in models:
        model = Package(path, weights="optional")
        data = (path / "coremldata.bin").read_bytes()
        assert sorted(description_file(model.spec)) == sorted(data)
        (apples,) = json.loads((path / "metadata.json").read_bytes())
        summaries = {"main": summarize(model.function("main"))}
        assert json.loads(metadata(model, apples["generatedClassName"], summaries)) == [apples]


def test_ops_and_precisions_are_counted_as_apple_counts_them(every):
    for path in every("metadata.json"):
        (apples,) = json.loads(path.read_bytes())
        if not (path.parent / "coremldata.bin").exists():
            summary = summarize(Package(path.parent, weights="optional").function("main"))
            assert summary == {k: v for k, v in apples.items() if re.search("Precision|Hist", k)}


@pytest.mark.parametrize(
    "name",
    [
        *("minilm-a", "fluidaudio-transpose", "parakeet-preprocessor", "text-cond"),
        *("text-enumerated-hashed-keys", "text-image-enumerated", "text-multifunction-range"),
        "text-optional-input-range",
    ],
)
def test_what_apple_adds_to_a_function_is_added_again(sample, monkeypatch, name):
    model = Package(sample(f"compiled/{name}"), weights="optional")
    text, read = model.compiled.text, model.message

    def as_packaged(function):
        (message := read(function)).attributes.clear()
        return message

    monkeypatch.setattr(model, "message", as_packaged)
    for function in text.functions:
        printed = Printer(text.version).function(function, rewritten(model, function))
        assert printed == text.source(function)


def test_every_sample_is_linted_and_counted_but_the_pipeline(every):
    for path in every("*.mlmodelc"):
        if "pipeline" in str(path):
            with pytest.raises(mlprogram.UnsupportedError, match="type pipeline"):
                mlprogram.lint(path)
        elif (path / "model.mil").stat().st_size < 160_000:
            findings = mlprogram.lint(path, neural_engine=True)
            assert [each for each in findings if each.severity == "error"] == [], path
            lacks = "BLOBFILE" in (path / "model.mil").read_text() and not any(path.glob("weights"))
            assert lacks == any("/weights/" in each.where for each in findings)
            assert all(cost.ops for cost in mlprogram.count_cost(path).values())


def test_apples_loop_and_states_compute_what_they_say(sample):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    loop = mlprogram.load(sample("compiled/text-while-loop-lists"), engine="numpy")
    np.testing.assert_array_equal(loop.predict({"x": x})["list_gather_0"], [0 * x, 2 * x])
    model = mlprogram.load(sample("compiled/text-stateful-two-states"), engine="numpy")
    state, ones = model.make_state(), {"x": np.ones((1, 4), np.float32)}
    assert [model.predict(ones, state)["y"][0, 0] for _ in range(2)] == [2, 5]
