"""A package through the portable compiler and back, and what either step refuses."""

import json
import os
import shutil
import struct
from dataclasses import replace

import numpy as np
import pytest
from compiled_checks import assert_same_bits, bits, write_unchecked
from PIL import Image
from tiny_programs import WEIGHTS, ct, editing, mb, noise, save, state, symbol, tensor

import mlprogram
from mlprogram.reader.mlpackage.package import Package
from mlprogram.writer.model import write_compiled
from mlprogram.writer.opsets import RELEASES
from mlprogram.writer.provenance import program_differences


def layer(x):
    return mb.relu(x=mb.linear(x=x, weight=noise(8, 8), bias=noise(8, seed=1)), name="y")


def counter(x, total):
    half = mb.cast(x=x, dtype="fp16", name="half")
    after = mb.add(x=mb.read_state(input=total), y=half, name="after")
    return mb.mul(x=mb.coreml_update_state(state=total, value=after), y=np.float16(3), name="y")


def looping(x):
    def step(i, v):
        is_first = mb.equal(x=i, y=0)
        grown = mb.cond(pred=is_first, _true_fn=lambda: layer(v), _false_fn=lambda: mb.sin(x=v))
        return mb.add(x=i, y=1), grown

    return mb.while_loop(_cond=lambda i, v: mb.less(x=i, y=3), _body=step, loop_vars=(0, x))[1]


def sampling(x):
    options = {"sampling_mode": "bilinear", "padding_mode": "constant", "padding_value": 0.0}
    options |= {"coordinates_mode": "unnormalized", "align_corners": True}
    return mb.resample(x=x, coordinates=noise(1, 3, 3, 2), **options)


def compressed(x):
    codes = np.random.default_rng(0).integers(0, 256, (8, 8))
    dtype = ct.converters.mil.mil.types.type_mapping.string_to_nptype
    mask = (codes % 2).astype(dtype("uint1"))
    weights = [
        *(
            mb.constexpr_lut_to_dense(
                indices=(codes % 2**n).astype(dtype(f"uint{n}")), lut=noise(1, 1, 2**n, 1)
            )
            for n in (1, 2, 3, 4, 6, 8)
        ),
        mb.constexpr_blockwise_shift_scale(
            data=(codes % 16 - 8).astype(dtype("int4")), scale=noise(8, 2)
        ),
        mb.constexpr_sparse_to_dense(mask=mask, nonzero_data=noise(int(mask.sum()))),
    ]
    return [mb.linear(x=x, weight=weight) for weight in weights]


def compressed_before_ios_18(x):
    codes = np.random.default_rng(0).integers(0, 128, (8, 8)).astype(np.uint8)
    shape, mask = np.uint32([8, 8]), codes[0]
    weights = [
        mb.constexpr_lut_to_dense(indices=codes[:4].ravel(), lut=noise(16), shape=shape),
        mb.constexpr_affine_dequantize(
            quantized_data=codes, zero_point=np.uint8(3), scale=noise(8), axis=0
        ),
        mb.constexpr_sparse_to_dense(
            mask=mask, nonzero_data=noise(int(np.unpackbits(mask).sum())), shape=shape
        ),
    ]
    return [mb.linear(x=x, weight=weight) for weight in weights]


def taking(shape, **options):
    return {"inputs": [ct.TensorType("x", shape, np.float32, **options)]}


PROGRAMS = {
    "plain": lambda at: save(at, layer, tensor(2, 8), target="iOS15"),
    "state": lambda at: save(at, counter, tensor(4), state(4)),
    "blocks": lambda at: save(at, looping, tensor(2, 8), target="iOS17"),
    "resample": lambda at: save(at, sampling, tensor(1, 2, 4, 4)),
    "compressed": lambda at: save(at, compressed, tensor(2, 8)),
    "compressed-16": lambda at: save(at, compressed_before_ios_18, tensor(2, 8), target="iOS16"),
    "range": lambda at: save(at, layer, tensor(symbol(), 8), **taking((ct.RangeDim(1, 4), 8))),
    "enumerated": lambda at: save(
        at, layer, tensor(symbol(), 8), **taking(ct.EnumeratedShapes([(1, 8), (3, 8)]))
    ),
    "optional": lambda at: save(
        at, layer, tensor(1, 8), **taking((1, 8), default_value=np.full((1, 8), 2.5, np.float32))
    ),
}


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    made = {}
    for name, make in PROGRAMS.items():
        package = make(tmp_path_factory.mktemp(name))
        write_compiled(package, compiled := package.with_suffix(".mlmodelc"))
        made[name] = package, compiled
    return made


@pytest.fixture
def pair(pairs, tmp_path):
    """Copies, to damage."""
    return lambda name="plain": [shutil.copytree(p, tmp_path / p.name) for p in pairs[name]]


def rewrite(compiled, old, new):
    text = (compiled / "model.mil").read_text()
    assert old in text
    (compiled / "model.mil").write_text(text.replace(old, new))


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_is_its_package_to_every_engine_and_analysis(pairs, name):
    package, compiled = pairs[name]
    for engine in ("numpy", "numpy-fp16", "native"):
        assert_same_bits(package, compiled, engine)
    assert mlprogram.describe(compiled, check=True) == mlprogram.describe(package)
    assert mlprogram.count_cost(compiled) == mlprogram.count_cost(package)
    ours, theirs = (
        [replace(each, where="") for each in mlprogram.lint(path, neural_engine=True)]
        for path in (compiled, package)
    )
    assert ours == theirs
    assert list(program_differences(package, compiled)) == []


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("plain", "program(1.0)\n"),
        ("plain", '"mlprogram-version"'),
        ("state", "\n            write_state(data = "),
        ("resample", 'coordinates_format = string("xy")'),
        ("range", '("RangeDims", {{"x", [[1, 4], [8, 8]]}})'),
        ("enumerated", '{{"x", [3, 8]}}'),
        ("optional", '[CoreML_InputDefaultValues = dict<string, fp32>({{"x", 2.5}})]'),
    ],
)
def test_it_has_what_apples_compiler_adds_but_not_its_name(pairs, name, text):
    program = (pairs[name][1] / "model.mil").read_text()
    assert text in program
    assert "coremlc" not in program


def test_a_constant_that_a_compressed_weight_names_is_repeated_in_place(pair, tmp_path):
    package, _ = pair("compressed")
    with editing(package) as program:
        op = program.ops["constexpr_blockwise_shift_scale"]
        scale, named = op.inputs["scale"].arguments[0], type(op)(type="const")
        named.attributes["val"].CopyFrom(scale.value)
        named.outputs.add(name="named", type=scale.value.type)
        scale.name = "named"
        program.block.operations.insert(0, named)
    write_compiled(package, compiled := tmp_path / "again.mlmodelc")
    text = (compiled / "model.mil").read_text()
    assert ("named = const()" in text, "scale = named" in text) == (True, False)
    rewrite(compiled, "named = const", "renamed = const")
    assert list(program_differences(package, compiled)) == []


def test_an_image_is_known_from_the_description(tmp_path):
    sizes = ct.EnumeratedShapes([(1, 3, 2, 4), (1, 3, 4, 4)])
    image = ct.ImageType("x", sizes, color_layout=ct.colorlayout.BGR)
    specs = tensor(1, 3, symbol(), 4)
    package = save(tmp_path, lambda x: mb.sqrt(x=x), specs, target="iOS16", inputs=[image])
    write_compiled(package, compiled := tmp_path / "a.mlmodelc")
    assert '{"x_1_1_3_2_4_", {{"x", [1, 3, 2, 4]}}}' in (compiled / "model.mil").read_text()
    (entry,) = json.loads((compiled / "metadata.json").read_bytes())[0]["inputSchema"]
    assert (entry["colorspace"], entry["enumeratedSizes"]) == ("BGR", "[[4, 2], [4, 4]]")
    calls = [{"x": Image.frombytes("RGB", (4, 2), bytes(range(24)))}]
    ours, theirs = (bits(mlprogram.load(p, engine="numpy"), calls) for p in (compiled, package))
    assert ours == theirs


def test_the_trace_and_compare_take_it(pair):
    package, compiled = pair("state")
    model = mlprogram.load(compiled, trace=(trace := mlprogram.Trace()))
    model.predict({"x": np.full(4, 3e4, np.float32)}, model.make_state())
    assert trace.faults[0].where == "model.mlmodelc:main:y"
    calls = [{"x": noise(4)}] * 2
    assert mlprogram.compare(package, compiled, calls).outputs == {"model.mlmodelc:main:y": 0}
    rewrite(compiled, "fp16(0x1.8p+1)", "fp16(0x1p+2)")
    comparison = mlprogram.compare(package, compiled, calls)
    assert (comparison.ops[0].type, max(comparison.outputs.values()) > 0.1) == ("mul", True)


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("plain", "= relu(", "= tanh(", "differs at the relu 'y'"),
        ("blocks", "= sin(", "= cos(", "differs at the sin"),
        ("blocks", "[]>(3)", "[]>(4)", "differs at the less"),
        ("compressed", "uint64(64)", "uint64(192)", "differs at the constexpr_lut_to_dense"),
        ("state", "(data = after", "(data = half", "write_state"),
        ("resample", 'string("xy")', 'string("yx")', "differs at the resample"),
        ("plain", "        } ->", "tensor<fp32, [2, 8]> z = abs(x = y);} ->", "adds the abs 'z'"),
    ],
)
def test_another_program_is_told_from_its_packages(pair, name, old, new, words):
    package, compiled = pair(name)
    rewrite(compiled, old, new)
    ((function, found),) = program_differences(package, compiled)
    assert (function, words in found) == ("main", True), found


@pytest.mark.parametrize("name", ["blocks", "state", "resample", "compressed"])
def test_what_a_compiler_may_change_is_no_difference(pair, name):
    package, compiled = pair(name)
    rewrite(compiled, "const()[name = ", "const( )[label = ")
    assert list(program_differences(package, compiled)) == []


@pytest.mark.parametrize("stand_in", [None, "version https://git-lfs.github.com/spec/v1\n"])
def test_without_weights_the_lint_goes_on_and_says_what_it_skipped(tmp_path, stand_in):
    def faulty(x):
        return mb.add(x=mb.linear(x=mb.log(x=x), weight=np.float16(noise(8, 8) * np.inf)), y=x)

    write_compiled(
        save(tmp_path, faulty, tensor(1, 8, dtype="fp16")), path := tmp_path / "a.mlmodelc"
    )
    rules, cost = {each.rule for each in mlprogram.lint(path)}, mlprogram.count_cost(path)
    assert {"fp16-infinite-weight", "fp16-zero-epsilon"} <= rules
    (weights := path / "weights/weight.bin").unlink()
    if stand_in:
        weights.write_text(stand_in)
    findings = {each.rule: each for each in mlprogram.lint(path)}
    assert findings.keys() == rules - {"fp16-infinite-weight"} | {"lint-skipped"}
    assert "fp16-infinite-weight" in findings["lint-skipped"].message
    assert mlprogram.count_cost(path) == cost
    with pytest.raises(mlprogram.PackageError, match=r"weight\.bin"):
        mlprogram.load(path, engine="numpy")


@pytest.mark.parametrize("name", ["state", "optional"])
def test_without_its_description_it_is_read_from_its_program_but_is_not_sound(pair, name):
    package, compiled = pair(name)
    (compiled / "coremldata.bin").unlink()
    assert mlprogram.describe(compiled) == mlprogram.describe(package)
    assert "model.mlmodelc/coremldata.bin" in [each.where for each in mlprogram.lint(compiled)]
    with pytest.raises(mlprogram.PackageError, match=r"coremldata\.bin"):
        mlprogram.describe(compiled, check=True)


@pytest.mark.parametrize("name", ["coremldata.bin", "analytics/coremldata.bin"])
def test_a_binary_file_cut_anywhere_is_damaged(pair, name):
    _, compiled = pair()
    data = (compiled / name).read_bytes()
    for end in range(0, len(data), 7):
        (compiled / name).write_bytes(data[:end])
        with pytest.raises(mlprogram.PackageError, match="cut off"):
            mlprogram.describe(compiled, check=True)


@pytest.mark.parametrize(("number", "kind"), [(202, "pipeline"), (500, "neuralNetwork")])
def test_another_kind_of_model_is_refused_by_name(tmp_path, number, kind):
    (path := tmp_path / "a.mlmodelc").mkdir()
    (path / "coremldata.bin").write_bytes(struct.pack("<I", number) + bytes(100))
    for job in (mlprogram.describe, mlprogram.lint, mlprogram.load):
        with pytest.raises(mlprogram.UnsupportedError, match=f"type {kind}\\."):
            job(path)


def test_a_classifier_is_described_and_linted_but_neither_run_nor_written(tmp_path):
    labels = ct.ClassifierConfig(list("abcdefgh"))
    package = save(tmp_path, layer, tensor(1, 8), classifier_config=labels)
    with pytest.raises(mlprogram.UnsupportedError, match="writes a classifier"):
        write_compiled(package, compiled := tmp_path / "a.mlmodelc")
    write_unchecked(package, compiled)
    lines = (compiled / "model.mil").read_text().splitlines()
    kept = [line for line in lines[:-2] if "classify(" not in line and "list<" not in line]
    (compiled / "model.mil").write_text("\n".join([*kept, "        } -> (y);", "}"]))
    assert mlprogram.describe(compiled, check=True) == mlprogram.describe(package)
    assert mlprogram.lint(compiled) == []
    assert list(program_differences(package, compiled)) == []
    with pytest.raises(mlprogram.UnsupportedError, match="classifier's labels"):
        mlprogram.load(compiled, engine="numpy")


def test_weights_are_linked_or_else_copied_and_never_symbolic(pair, tmp_path, monkeypatch):
    package, _ = pair()
    (package / WEIGHTS).rename(blob := tmp_path / "blob")
    (package / WEIGHTS).symlink_to(blob)  # as in the Hub's cache
    write_compiled(package, tmp_path / "a.mlmodelc")
    assert (tmp_path / "a.mlmodelc/weights/weight.bin").lstat().st_ino == blob.stat().st_ino

    def cross_device(*_):
        raise OSError(18, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", cross_device)
    write_compiled(package, tmp_path / "b.mlmodelc")
    copy = tmp_path / "b.mlmodelc/weights/weight.bin"
    assert (copy.samefile(blob), copy.read_bytes()) == (False, blob.read_bytes())


def _mix_shapes(program):
    other = program.spec.description.input.add()
    other.CopyFrom(program.spec.description.input[0])
    program.function.inputs.add(name="other", type=program.function.inputs[0].type)
    other.name, axes = "other", other.type.multiArrayType.shapeRange.sizeRanges
    axes.add(lowerBound=1, upperBound=3)
    axes.add(lowerBound=8, upperBound=8)


def _rename_input(program):
    program.function.inputs[0].name = program.spec.description.input[0].name = "state"
    program.ops["linear"].inputs["x"].arguments[0].name = "state"


def _result(program):
    return program.ops["linear"].outputs[0].type.tensorType


def _input(program):
    return program.spec.description.input[0].type.multiArrayType


def _op_name(program):
    return program.ops["relu"].attributes["name"].immediateValue.tensor.strings.values


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("plain", lambda p: setattr(p.ops["relu"], "type", "swish"), "has no op 'swish'"),
        ("plain", lambda p: setattr(p.ops["relu"], "type", "quantize"), "iOS 15 has no op"),
        ("enumerated", _mix_shapes, "load-mixed-shapes"),
        ("state", lambda p: setattr(p.spec, "specificationVersion", 8), "load-spec-version"),
        ("range", lambda p: setattr(_input(p).shapeRange.sizeRanges[0], "upperBound", -1), "bound"),
        ("plain", lambda p: setattr(p.spec, "specificationVersion", 10), "(iOS 26)"),
        ("plain", lambda p: setattr(_result(p), "rank", -1), "unknown rank"),
        ("plain", lambda p: setattr(_result(p), "dataType", 24), "tensor of int64"),
        ("plain", lambda p: _op_name(p).__setitem__(0, 'a"b'), "the text 'a\"b'"),
        ("plain", lambda p: p.function.attributes["x"].SetInParent(), "the attribute 'x'"),
        ("plain", _rename_input, "the name 'state'"),
        ("optional", lambda p: setattr(_input(p), "floatDefaultValue", 1 / 3), "default value"),
    ],
)
def test_what_apple_refuses_or_was_never_seen_to_write_is_refused(
    pair, tmp_path, name, change, words
):
    package, _ = pair(name)
    with editing(package) as program:
        change(program)
    with pytest.raises(mlprogram.Error) as refusal:
        write_compiled(package, tmp_path / "out/a.mlmodelc")
    assert words in str(refusal.value)
    assert not (tmp_path / "out").exists()


def test_the_table_of_ops_is_coremltools_own():
    registered = ct.converters.mil.mil.ops.registry.SSAOpRegistry.core_ops
    firsts = {name: max(15, min(forms).value + 9) for name, forms in registered.items()}
    del firsts["_const_symbolic"]
    assert {op: each[0] for op, each in RELEASES.items()} == firsts | {"write_state": 18}


def test_the_same_package_gives_the_same_bytes(pairs, tmp_path):
    package, compiled = pairs["blocks"]
    write_compiled(package, again := tmp_path / compiled.name)
    for path in filter(os.path.isfile, compiled.rglob("*")):
        assert (again / path.relative_to(compiled)).read_bytes() == path.read_bytes()
    assert Package(again).compiled.compiler.startswith("mlprogram 0.")
