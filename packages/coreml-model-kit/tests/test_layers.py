"""Each layer, as saved, against torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as functional

import mlprogram
from coreml_model_kit.converter.compression.palette import palettize
from coreml_model_kit.converter.compression.rounding import quantize
from coreml_model_kit.converter.graph import layers
from coreml_model_kit.converter.graph.builder import scope
from coreml_model_kit.converter.graph.package import Function, Input, Range, save_package
from coreml_model_kit.converter.graph.tensor import concat, where

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float16)


def wide(array):
    return torch.tensor(array, dtype=torch.float32)


@pytest.fixture
def save(tmp_path):
    def save(forward, dtype="fp16", **shapes):
        inputs = {name: Input(dtype, shape) for name, shape in shapes.items()}
        function = Function(inputs=inputs, forward=lambda given, _: forward(**given))
        save_package(tmp_path / "model.mlpackage", function)
        return tmp_path / "model.mlpackage"

    return save


def test_indexing_and_operators_mean_what_they_mean_in_numpy(save):
    def compute(x, join, choose):
        return {
            "last": x[..., -1],
            "strided": x[1, ::2, 1:-1],
            "tail": x[:, 2:],
            "arithmetic": abs(1 - x) * 2 + np.arange(5) * -x / 4,
            "joined": join([x[0], x[1]], 1),
            "chosen": choose(x > 0.5, x, -1.0),
        }

    x = normal(2, 3, 5).astype(np.float32)
    package = save(lambda x: compute(x, concat, where), "fp32", x=x.shape)
    found = mlprogram.load(package).predict({"x": x})
    for name, expected in compute(x, np.concatenate, np.where).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-5, err_msg=name)


def test_causal_attention_with_rope_matches_torch_at_any_length(save):
    angles = np.tile(RANDOM.uniform(0, 6, (1, 4)), 2)
    cos, sin = np.cos(angles), np.sin(angles)

    def forward(x):
        q, k, v = (layers.split_heads(each, 2) for each in x.split(3))
        positions = layers.arange(x.length(1))
        mask = layers.causal_mask(positions, positions, "fp32")
        q = layers.rope(q, q.like(cos), q.like(sin))
        return {"y": layers.merge_heads(layers.attention(q, k, v, mask, scale=0.3))}

    model = mlprogram.load(save(forward, "fp32", x=(1, Range(1, 9), 48)), engine="numpy")
    for length in (1, 9):
        x = normal(1, length, 48)
        q, k, v = (each.unflatten(-1, (2, 8)).transpose(1, 2) for each in wide(x).chunk(3, -1))
        turned = torch.complex(*q.chunk(2, -1)) * torch.polar(torch.ones(4), wide(angles[0, :4]))
        q = torch.cat([turned.real, turned.imag], -1)
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3)
        np.testing.assert_allclose(
            model.predict({"x": x})["y"], y.transpose(1, 2).flatten(2), atol=1e-5
        )


@pytest.mark.parametrize(("time", "heads"), [(1, 4), (5, 1)])
def test_one_token_or_one_head_needs_no_transpose(save, time, heads):
    def forward(x):
        split = layers.split_heads(x, heads)
        return {"split": split, "merged": layers.merge_heads(split * 2)}

    x = normal(1, time, 8)
    model = mlprogram.load(save(forward, "fp32", x=x.shape), engine="numpy")
    found = model.predict({"x": x})
    np.testing.assert_allclose(found["split"], x.reshape(1, time, heads, -1).swapaxes(1, 2))
    np.testing.assert_allclose(found["merged"], x * 2)
    assert "transpose" not in {op.type for op in model.program.body.ops}


def test_rms_norm_holds_in_fp16_from_zero_to_the_largest_value(save):
    sizes = np.array([0, 1e-5, 1e-3, 1, 300, 1.3e4])[:, None]
    x, weight = (normal(6, 256) * sizes).astype(np.float16), normal(256)
    x[-1, 0] = 65504
    package = save(lambda x: {"y": layers.rms_norm(x, weight, 1e-6)}, x=x.shape)
    trace = mlprogram.Trace()
    found = mlprogram.load(package, trace=trace).predict({"x": x})["y"]
    expected = functional.rms_norm(wide(x), [256], wide(weight), 1e-6)
    np.testing.assert_allclose(found, expected, rtol=5e-3, atol=1e-3)
    assert not trace.faults
    assert not [f for f in mlprogram.lint(package, neural_engine=True) if f.severity != "note"]


def test_compressed_weights_are_saved_as_given_and_stay_compressed(save):
    weight, x = normal(64, 128), normal(3, 128)
    forms = {
        "palette8": palettize(weight),
        "palette4": palettize(weight, 4),
        "linear8": quantize(weight),
        "linear4": quantize(weight, 4),
    }
    package = save(lambda x: {n: layers.linear(x, w) for n, w in forms.items()}, x=x.shape)
    found = mlprogram.load(package, engine="numpy").predict({"x": x})
    for name, form in forms.items():
        is_palette = name.startswith("palette")
        dense = (
            wide(form.palette[form.indices])
            if is_palette
            else wide(form.values) * wide(form.scales)[:, None]
        )
        assert (dense - wide(weight)).std() < (0.01 if name.endswith("8") else 0.15)
        np.testing.assert_allclose(found[name], wide(x) @ dense.T, atol=0.03)
    assert next(package.rglob("weight.bin")).stat().st_size < 3.4 * weight.size


def test_ops_are_named_after_their_layer(save):
    def forward(x):
        with scope("h.3"), scope("mlp"):
            large = x * 1e4
        return {"y": abs(large)}

    trace = mlprogram.Trace()
    mlprogram.load(save(forward, x=(2,)), trace=trace).predict({"x": np.float32([1, 9])})
    assert trace.faults[0].where.endswith("h_3_mlp_mul_0")
