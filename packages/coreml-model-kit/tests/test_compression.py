"""The compression step. Expected values are products with the matrix as it was."""

import gc
import json
import math
import tracemalloc

import numpy as np
import pytest

import bundle_spec
import mlprogram
from coreml_model_kit.converter import (
    Function,
    Input,
    Inputs,
    Range,
    Recipe,
    compress,
    cut,
    head_function,
    head_weight,
    layers,
    save_package,
    to_dense,
)
from coreml_model_kit.converter.compression.forms import stored_bytes
from coreml_model_kit.converter.compression.gptq import round_to
from coreml_model_kit.converter.compression.rotation import Rotation
from coreml_model_kit.errors import CheckpointError

RANDOM = np.random.default_rng(0)
WEIGHT = (RANDOM.normal(0, 0.1, (48, 96)) * RANDOM.uniform(0.5, 2, (48, 1))).astype("f")
MIXING = RANDOM.normal(size=(96, 96)) / np.arange(1, 97)[:, None]  # so that inputs are correlated
SEEN, UNSEEN = (RANDOM.normal(size=(2, 1024, 96)) @ MIXING).astype("f")


def error(matrix, x=UNSEEN, weight=WEIGHT):
    return np.linalg.norm(x @ (to_dense(matrix) - weight).T) / np.linalg.norm(x @ weight.T)


@pytest.mark.parametrize("bits", [4, 6, 8])
@pytest.mark.parametrize("options", [{}, {"block": 32}, {"group": 8}])
def test_feedback_lowers_the_error_on_inputs_it_has_not_seen(bits, options):
    plain, fed = (compress(WEIGHT, bits, inputs, **options) for inputs in (None, Inputs(SEEN)))
    assert error(plain) < 2.2 * 2.0**-bits
    assert error(fed) < 0.6 * error(plain)


def test_feedback_is_gptq_as_its_paper_gives_it():
    levels, inputs = np.linspace(-0.5, 0.5, 16), Inputs(SEEN)
    feedback = inputs.hessian(None)
    order = feedback.order
    inverse = np.linalg.inv(inputs._covariance(None).astype(float)[order][:, order])
    rest, expected = WEIGHT[:, order].astype(float), np.empty(WEIGHT.shape, int)
    for k, column in enumerate(order):
        expected[:, column] = np.abs(rest[:, k, None] - levels).argmin(1)
        rest -= np.outer(rest[:, k] - levels[expected[:, column]], inverse[k] / inverse[k, k])
        inverse -= np.outer(inverse[:, k], inverse[k]) / inverse[k, k]
    same_rows = (round_to(levels, WEIGHT, feedback) == expected).all(1)
    assert same_rows.mean() > 0.85  # a near tie changes the rest of its row


def test_rotated_blocks_survive_an_input_with_spikes():
    x = RANDOM.normal(size=(1024, 96)).astype("f")
    x[::64, 5] = 3000
    plain, rotated = (compress(WEIGHT, 4, Inputs(x), block=block) for block in (1, 32))
    assert error(rotated, x) < 0.3 * error(plain, x)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("samples", [np.zeros((4, 96)), SEEN[:1], SEEN[:9] * 1e4])
def test_rows_of_zeros_and_poor_samples_do_no_damage(bits, samples):
    weight = WEIGHT * (np.arange(48) % 3 == 0)[:, None]
    assert error(compress(weight, bits, Inputs(samples), block=32), weight=weight) < 3 * 2.0**-bits
    assert not to_dense(compress(0 * weight, bits, Inputs(samples))).any()


def test_a_weight_past_fp16_is_refused_by_name():
    with pytest.raises(CheckpointError, match="up_proj: it reaches"):
        compress(WEIGHT * 1e6, 4, name="up_proj")


@pytest.mark.parametrize("width", [1, 7, 64, 96, 576])
def test_a_rotation_keeps_lengths_and_spreads_a_spike(width):
    rotation, identity = Rotation(width), np.eye(width, dtype="f")
    matrix = rotation(identity)
    np.testing.assert_allclose(matrix @ matrix.T, identity, atol=1e-5)
    np.testing.assert_allclose(rotation.undo(matrix), identity, atol=1e-5)
    assert np.abs(matrix).max() <= math.sqrt(2 / width) + 1e-6


FORMS = {
    "pal4": compress(WEIGHT, 4),
    "pal6_rotated": compress(WEIGHT, 6, block=32),
    "pal4_groups": compress(WEIGHT, 4, group=8),
    "pal8_groups": compress(WEIGHT, 8, group=16),
    "int8_rotated": compress(WEIGHT, 8, block=16),
}


def test_a_saved_graph_applies_each_form(tmp_path):
    bias, x = RANDOM.normal(size=48).astype(np.float16), UNSEEN[:5].astype(np.float16)

    def forward(inputs, _):
        channels = inputs["x"].transpose(0, 2, 1).reshape(1, 96, 1, -1)
        linears = {name: layers.linear(inputs["x"], form, bias) for name, form in FORMS.items()}
        return linears | {
            f"{name}_conv": layers.project(channels, form.reshape(48, 96, 1, 1))
            for name, form in FORMS.items()
        }

    path = tmp_path / "forms.mlpackage"
    save_package(path, Function(inputs={"x": Input("fp16", (1, Range(1, 8), 96))}, forward=forward))
    found = mlprogram.load(path, engine="numpy").predict({"x": x[None]})
    for name, form in FORMS.items():
        expected = x @ to_dense(form).T
        np.testing.assert_allclose(found[name][0], expected + bias, atol=0.01)
        np.testing.assert_allclose(found[f"{name}_conv"][0, :, 0].T, expected, atol=0.01)
    assert not [each for each in mlprogram.lint(path) if "block" in each.rule]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_part_of_a_form_is_that_part_of_the_matrix(form):
    part = (slice(16, 48), slice(32, 96))
    np.testing.assert_allclose(to_dense(cut(form, *part)), to_dense(form)[part], atol=1e-6)


@pytest.mark.parametrize("slices", [1, 3])
def test_a_calibrated_head_is_closer_and_its_logits_are_not_shifted(tmp_path, slices):
    head = (RANDOM.normal(0, 0.1, (600, 96)) + RANDOM.normal(0, 0.3, 96)).astype("f")
    x, errors = UNSEEN[:16].astype(np.float16), []
    for number, hidden in enumerate((None, SEEN)):
        path, weight = tmp_path / f"{number}.mlpackage", head_weight(np.split(head, 4), 4, hidden)
        save_package(path, head_function(weight, tokens=16, slices=slices))
        logits = mlprogram.load(path, engine="numpy").predict({"hidden_states": x[None]})["logits"]
        errors.append(np.linalg.norm(logits.reshape(16, -1) - x @ head.T))
    assert errors[1] < 0.2 * errors[0]


SHAPES = {f"m{i}": (48, 96) for i in range(20)}


@pytest.mark.parametrize("bits", [4.5, 5, 6, 7.25])
def test_a_recipe_fills_its_budget_and_favours_what_is_harmed_most(bits):
    recipe = Recipe(bits, SHAPES)
    recipe.choose({name: 2.0**index for index, name in enumerate(SHAPES)})
    stored = sum(stored_bytes(recipe.store(name, WEIGHT)) for name in SHAPES)
    assert bits - 0.11 < 8 * stored / (20 * WEIGHT.size) <= bits
    widths = list(recipe.widths.values())
    assert widths == sorted(widths)
    assert widths[0] < widths[-1]


@pytest.mark.parametrize("bits", [2.9, 8.1, 32, math.nan])
def test_other_widths_are_refused(bits):
    with pytest.raises(mlprogram.InputError, match="--bits: expected a number from 3 to 8"):
        Recipe(bits, SHAPES)


def test_the_record_has_each_form_and_the_bytes_in_the_package(tmp_path):
    recipe, path = Recipe(4, {"m": WEIGHT.shape}), "m.mlpackage"
    stored = recipe.store("m", WEIGHT)
    function = Function(
        inputs={"x": Input("fp16", (1, 96))},
        forward=lambda inputs, _: {"y": layers.linear(inputs["x"], stored)},
    )
    with bundle_spec.create(tmp_path / "b", name="b", version="1.0.0") as draft:
        save_package(draft.path(path), function, optimize=False)
        draft.add_graph("m", path, role="m", compute_units="all", compression=recipe.label)
        recipe.record(draft)
    record = json.loads((tmp_path / "b/compression.json").read_bytes())
    assert record["weights"] == {"m": {"form": "pal4", "bytes": 48 * 48 + 2 * 48 + 2 * 16}}
    blob = next((tmp_path / "b").rglob("weight.bin")).stat().st_size
    assert 0 < blob - record["stored_bits"] * WEIGHT.size / 8 < 600  # the headers, and a bias


def test_rounding_leaves_no_array_for_the_garbage_collector():
    """It runs seldom here, so arrays in a reference cycle would pile up by the gigabyte."""
    random = np.random.default_rng(0)
    weight, samples = random.normal(size=(2, 256, 256)).astype(np.float32)
    gc.disable()
    tracemalloc.start()
    try:
        compress(weight, 8, Inputs(samples))
        assert tracemalloc.get_traced_memory()[0] < weight.nbytes / 4
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize("block", [1, 64])
def test_a_shortfall_moves_a_matrix_to_the_one_that_gives_the_wanted_outputs(block):
    random = np.random.default_rng(0)
    weight, wanted = random.standard_normal((2, 24, 320), np.float32)  # wider than two panels
    x = random.standard_normal((8000, 320), np.float32) + random.standard_normal((8000, 1)) / 2
    inputs = Inputs(x * random.uniform(0.5, 2, 320))
    shortfall = (inputs.samples @ (wanted - weight).T).T @ inputs.samples
    found = to_dense(compress(weight, 8, inputs, block=block, shortfall=shortfall))
    assert np.std(found - wanted) < 0.15 * np.std(weight - wanted)
