"""What `predict` takes and returns, by Core ML's rules."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from tiny_programs import ct, mb, noise, save, symbol, tensor

import mlprogram
from mlprogram import InputError


def load(folder, build, *specs, **options):
    return mlprogram.load(save(folder, build, *specs, **options), engine="numpy")


def from_torch(folder, function, examples, **options):
    """By Apple's torch route, which alone gives some kinds of feature."""
    module = type("Wrapper", (torch.nn.Module,), {"forward": function})().eval()
    converted = ct.convert(
        torch.jit.trace(module, examples),
        minimum_deployment_target=ct.target.iOS18,
        skip_model_load=True,
        **options,
    )
    converted.save(str(folder / "model.mlpackage"))
    return mlprogram.load(folder / "model.mlpackage", engine="numpy")


@pytest.fixture(scope="module")
def halves(tmp_path_factory):
    def build(x):
        return mb.mul(x=x, y=np.float16(3), name="y"), mb.reduce_max(x=x, name="peak")

    return load(tmp_path_factory.mktemp("halves"), build, tensor(2, 3, dtype="fp16"))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32", "int8"])
def test_these_dtypes_are_taken_and_the_callers_dict_is_left_alone(halves, dtype):
    x = np.arange(6).astype(dtype).reshape(3, 2).T
    x.flags.writeable = False
    inputs = {"x": x}
    assert_array_equal(halves.predict(inputs)["y"], 3 * x)
    assert inputs["x"] is x


def test_fp16_features_are_rounded_and_come_back_as_float32(halves):
    outputs = halves.predict({"x": np.full((2, 3), 0.1)})
    assert outputs["y"].dtype == np.float32
    assert_array_equal(outputs["y"], np.float16(0.1) * np.float16(3))
    assert outputs["peak"].tolist() == [float(np.float16(0.1))]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": np.zeros((2, 3), np.int64)}, r"found int64.*astype\(np.float16\)"),
        ({"x": np.zeros((2, 3), bool)}, "found bool"),
        ({"x": [[1.0], [1.0, 2.0]]}, "expected an array of float16"),
        ({"x": None}, "found object"),
        ({"x": noise(3, 2)}, r"expected shape \[2, 3\], found \[3, 2\]"),
        ({"x": noise(1, 2, 3)}, r"found \[1, 2, 3\]"),
        ({}, "'x' is missing"),
        ({"x": noise(2, 3), "z": noise(1)}, r"no input 'z'\. It takes: x"),
    ],
)
def test_these_inputs_are_refused(halves, inputs, message):
    with pytest.raises(InputError, match=message):
        halves.predict(inputs)


def test_an_output_is_the_callers_own(tmp_path):
    model, x = load(tmp_path, lambda x: mb.identity(x=x, name="y"), tensor(3)), noise(3)
    model.predict({"x": x})["y"][...] = 0
    assert_array_equal(x, noise(3))


def test_a_range_holds_at_both_ends(tmp_path):
    inputs = [ct.TensorType("x", (1, ct.RangeDim(2, 5)))]
    model = load(tmp_path, lambda x: mb.abs(x=x, name="y"), tensor(1, symbol()), inputs=inputs)
    for length in (2, 5):
        assert_array_equal(model.predict({"x": noise(1, length)})["y"], abs(noise(1, length)))
    for length in (1, 6):
        with pytest.raises(InputError, match=r"expected shape \[1, 2\.\.5\]"):
            model.predict({"x": noise(1, length)})


def builder_route(folder, inputs):
    def build(a, b):
        return mb.concat(values=[a, b], axis=1, name="y")

    return load(folder, build, tensor(1, symbol()), tensor(1, symbol()), inputs=inputs)


def torch_route(folder, inputs):
    examples = torch.zeros(1, 2), torch.zeros(1, 3)
    options = {"inputs": inputs, "outputs": [ct.TensorType("y")]}
    return from_torch(folder, lambda _, a, b: torch.cat([a, b], 1), examples, **options)


@pytest.mark.parametrize("route", [builder_route, torch_route])
def test_enumerated_shapes_of_two_inputs_pair_up_by_index(tmp_path, route):
    """apple/coremltools#2271."""
    lists = {"a": [(1, 2), (1, 4)], "b": [(1, 3), (1, 5)]}
    model = route(tmp_path, [ct.TensorType(n, ct.EnumeratedShapes(s)) for n, s in lists.items()])
    for a, b in ((noise(1, 2), noise(1, 3)), (noise(1, 4), noise(1, 5))):
        assert_array_equal(model.predict({"a": a, "b": b})["y"], np.hstack([a, b]))
    with pytest.raises(InputError, match="a has entry 0, b has entry 1"):
        model.predict({"a": noise(1, 2), "b": noise(1, 5)})
    with pytest.raises(InputError, match=r"expected shape \[1, 2\] or \[1, 4\], found \[1, 3\]"):
        model.predict({"a": noise(1, 3), "b": noise(1, 3)})


def test_an_optional_input_takes_its_default(tmp_path):
    def build(x, bias):
        return mb.add(x=x, y=bias, name="y")

    default = np.full(3, 2.5, np.float32)
    inputs = [ct.TensorType("x", (3,)), ct.TensorType("bias", (3,), default_value=default)]
    model, x = load(tmp_path, build, tensor(3), tensor(3), inputs=inputs), noise(3)
    assert_array_equal(model.predict({"x": x})["y"], x + 2.5)
    assert_array_equal(model.predict({"x": x, "bias": x})["y"], x + x)


def test_a_shape_too_large_to_allocate_is_an_input_error(tmp_path):
    model = load(tmp_path, lambda shape: mb.fill(shape=shape), tensor(2, dtype="int32"))
    with pytest.raises(InputError, match=r"fill .* Unable to allocate"):
        model.predict({"shape": np.array([2**28, 2**28], np.int32)})


PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


@pytest.mark.parametrize(
    ("layout", "pixels", "planes"),
    [
        ("RGB", PIXELS, PIXELS.transpose(2, 0, 1)),
        ("BGR", PIXELS, PIXELS.transpose(2, 0, 1)[::-1]),
        ("GRAYSCALE", PIXELS[..., 0], PIXELS[None, ..., 0]),
        ("GRAYSCALE_FLOAT16", noise(4, 6), noise(1, 4, 6)),
    ],
)
def test_images_go_in_and_come_out(tmp_path, layout, pixels, planes):
    color = {"color_layout": ct.colorlayout[layout]}
    bias = [1.0, 2.0, 3.0] if len(planes) == 3 else 1.0
    offsets = np.reshape(bias, (-1, 1, 1)).astype(np.float32)
    model = from_torch(
        tmp_path,
        lambda _, x: (x + 0.5, (x - torch.from_numpy(offsets)) * 2),
        torch.zeros(1, *planes.shape),
        inputs=[ct.ImageType("x", (1, *planes.shape), scale=0.5, bias=bias, **color)],
        outputs=[ct.TensorType("tensor", dtype=np.float32), ct.ImageType("image", **color)],
        compute_precision=ct.precision.FLOAT32,
    )
    image = Image.fromarray(pixels)
    tensor_output, image_output = model.predict({"x": image}).values()
    assert_allclose(tensor_output[0], 0.5 * planes + offsets + 0.5, atol=1e-6)
    assert_allclose(np.asarray(image_output.convert(image.mode)), pixels, atol=1e-6)

    with pytest.raises(InputError, match="expected a PIL image, found ndarray"):
        model.predict({"x": planes[None]})
    with pytest.raises(InputError, match=f"mode {image.mode}, found RGBA"):
        model.predict({"x": image.convert("RGBA")})
    with pytest.raises(InputError, match=r"expected shape \[4, 6\], found \[6, 4\]"):
        model.predict({"x": image.resize((4, 6))})


@pytest.mark.parametrize(
    "shape",
    [
        (1, 3, ct.RangeDim(2, 4), ct.RangeDim(5, 6)),
        ct.EnumeratedShapes([(1, 3, 2, 5), (1, 3, 4, 6)]),
    ],
)
def test_an_image_may_have_several_sizes(tmp_path, shape):
    inputs = [ct.ImageType("x", shape)]
    model = from_torch(tmp_path, lambda _, x: x + 1, torch.zeros(1, 3, 2, 5), inputs=inputs)
    (y,) = model.predict({"x": Image.fromarray(PIXELS)}).values()
    assert_array_equal(y[0], PIXELS.transpose(2, 0, 1) + 1.0)
    with pytest.raises(InputError, match=r"found \[6, 4\]"):
        model.predict({"x": Image.new("RGB", (4, 6))})


@pytest.mark.parametrize("labels", [["cat", "собака", "鳥"], [7, 2**40, -1]])
def test_a_classifier_gives_a_label_and_a_dictionary(tmp_path, labels):
    options = {"classifier_config": ct.ClassifierConfig(labels)}
    model = load(tmp_path, lambda x: mb.softmax(x=x), tensor(1, 3), **options)
    outputs = model.predict({"x": np.log([[0.2, 0.7, 0.1]])})
    assert outputs == {
        "classLabel": labels[1],
        "classLabel_probs": pytest.approx(dict(zip(labels, [0.2, 0.7, 0.1], strict=True))),
    }
    assert type(outputs["classLabel"]) is type(labels[1])
