"""Reading a package: what it gives, what it leaves alone, and how it refuses a damaged one."""

import json
import os
import shutil
import struct
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from tiny_programs import MODEL, WEIGHTS, ct, editing, mb, noise, save, state, tensor

import mlprogram
from mlprogram import Feature, PackageError, UnsupportedError
from mlprogram.dtypes import unpack_bits

INPUTS = {"x": noise(2, 8)}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Has a weight file, a palette, inline constants, a state and a nested block."""

    def build(x, total):
        indices = (
            (np.arange(64) % 4).reshape(8, 8).astype(ct.converters.mil.mil.types.np_uint2_dtype)
        )
        weight = mb.constexpr_lut_to_dense(indices=indices, lut=noise(1, 1, 4, 1))
        y = mb.matmul(x=mb.linear(x=x, weight=weight), y=noise(8, 8))
        is_positive = mb.greater(x=mb.reduce_sum(x=y), y=0.0)
        y = mb.cond(pred=is_positive, _true_fn=lambda: mb.relu(x=y), _false_fn=lambda: mb.abs(x=y))
        y = mb.add(x=mb.cast(x=y, dtype="fp16"), y=mb.read_state(input=total))
        return mb.softmax(x=mb.coreml_update_state(state=total, value=y), axis=1, name="y")

    return save(tmp_path_factory.mktemp("reader"), build, tensor(2, 8), state(2, 8))


@pytest.fixture
def package(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy.mlpackage")


def load(package):
    return mlprogram.load(package, engine="numpy")


def run(package):
    model = load(package)
    return model.predict(INPUTS, model.make_state())["y"]


def snapshot(folder):
    return {
        path: (path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
    }


def test_describe_gives_the_signature(original):
    description = mlprogram.describe(original, check=True)
    assert (description.specification_version, description.default_function) == (9, "main")
    assert description.functions["main"] == mlprogram.Signature(
        inputs={"x": Feature(dtype="float32", shape=(2, 8))},
        outputs={"y": Feature(dtype="float16", shape=(2, 8))},
        states={"total": Feature(dtype="float16", shape=(2, 8))},
    )


def test_running_changes_no_file_and_imports_no_converter(package):
    before = snapshot(package)
    script = """
import sys, numpy, mlprogram
mlprogram.describe(sys.argv[1], check=True)
model = mlprogram.load(sys.argv[1], engine="numpy")
model.predict({"x": numpy.ones((2, 8))}, model.make_state())
print([name for name in ("coremltools", "torch", "scipy", "PIL") if name in sys.modules])
sys.modules.update(torch=None, transformers=None)  # they only make the next line slow
import coremltools.proto.Model_pb2
"""
    printed = subprocess.check_output([sys.executable, "-c", script, package], text=True)
    assert printed.strip() == "[]"
    assert snapshot(package) == before


def test_files_may_be_symlinks_as_in_the_hub_cache(original, package, tmp_path):
    for number, name in enumerate(("Manifest.json", MODEL, WEIGHTS)):
        blob = (package / name).rename(tmp_path / str(number))
        (package / name).symlink_to(os.path.relpath(blob, (package / name).parent))
    np.testing.assert_array_equal(run(package), run(original))


def test_a_manifest_may_start_with_a_byte_order_mark(original, package):
    manifest = package / "Manifest.json"
    manifest.write_text(manifest.read_text(), encoding="utf-8-sig")
    np.testing.assert_array_equal(run(package), run(original))


@pytest.mark.parametrize("name", ["Manifest.json", MODEL, WEIGHTS])
class TestEachFile:
    def test_missing(self, package, name):
        (package / name).unlink()
        with pytest.raises(PackageError, match=name.rpartition("/")[2]):
            load(package)

    def test_empty(self, package, name):
        (package / name).write_bytes(b"")
        with pytest.raises(PackageError, match=name):
            load(package)

    def test_git_lfs_pointer(self, package, name):
        (package / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
        with pytest.raises(PackageError, match=f"{name}: it is a Git LFS pointer"):
            load(package)

    def test_a_pipe_is_not_waited_for(self, package, name):
        (package / name).unlink()
        os.mkfifo(package / name)
        with pytest.raises(PackageError, match=name.rpartition("/")[2]):
            load(package)


@pytest.mark.parametrize("where", ["relative", "absolute"])
def test_paths_may_not_leave_the_package(package, tmp_path, where):
    shutil.copy(package / WEIGHTS, tmp_path / "outside")
    outside = "../../../outside" if where == "relative" else str(tmp_path / "outside")
    with editing(package) as program:
        for op in program.block.operations:
            if "val" in op.attributes and op.attributes["val"].HasField("blobFileValue"):
                op.attributes["val"].blobFileValue.fileName = f"@model_path/{outside}"
    with pytest.raises(PackageError, match=r"model\.mlmodel: the path .* leaves the package"):
        load(package)

    manifest = json.loads((package / "Manifest.json").read_text())
    manifest["itemInfoEntries"][manifest["rootModelIdentifier"]]["path"] = outside
    (package / "Manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(PackageError, match=r"Manifest\.json: the path .* leaves the package"):
        load(package)


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (4, 7, "version 2, found 7"),
        (64, 0, "no record starts at byte 64"),
        (72, 2**62, "bytes in the record at byte 64"),
        (80, 2**63, "a tensor ends at byte"),
    ],
)
def test_a_weight_record_that_lies_is_refused(package, place, value, message):
    data = bytearray((package / WEIGHTS).read_bytes())
    struct.pack_into("<Q", data, place, value)
    (package / WEIGHTS).write_bytes(data)
    with pytest.raises(PackageError, match=message):
        mlprogram.describe(package, check=True)


def far_offset(program):
    (binding,) = program.ops["constexpr_lut_to_dense"].inputs["indices"].arguments
    binding.value.blobFileValue.offset = 2**64 - 1


def dangling_argument(program):
    program.ops["softmax"].inputs["x"].arguments[0].name = "nowhere"


def dangling_result(program):
    program.ops["cond"].blocks[0].outputs[0] = "nowhere"


def name_from_an_inner_block(program):
    program.ops["softmax"].inputs["x"].arguments[0].name = program.ops["cond"].blocks[0].outputs[0]


def defined_twice(program):
    program.ops["softmax"].outputs[0].name = "x"


def state_used_as_a_tensor(program):
    program.ops["softmax"].inputs["x"].arguments[0].name = "total"


def missing_parameter(program):
    del program.ops["matmul"].inputs["y"]


def described_output_absent(program):
    program.spec.description.output[0].name = "z"


def described_state_wider(program):
    program.spec.description.state[0].type.stateType.arrayType.shape[0] = 2**50


def palette_of_another_shape(program):
    program.ops["constexpr_lut_to_dense"].outputs[0].type.tensorType.dimensions[0].constant.size = 9


def unknown_op(program):
    program.ops["cond"].blocks[0].operations[-1].type = "teleport"


def unknown_parameter(program):
    program.ops["softmax"].inputs["warmth"].arguments.add().name = "x"


def enormous_result(program):
    program.ops["matmul"].outputs[0].type.tensorType.dimensions[0].constant.size = 2**50


def neural_network(program):
    program.spec.neuralNetwork.SetInParent()


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (far_offset, PackageError, "expected a record at byte 18446744073709551615"),
        (dangling_argument, PackageError, "softmax 'y' reads 'nowhere'"),
        (dangling_result, PackageError, "nothing computes the result 'nowhere'"),
        (name_from_an_inner_block, PackageError, "which nothing before it defines"),
        (defined_twice, PackageError, "'x' is defined twice"),
        (state_used_as_a_tensor, PackageError, "has a state value for x"),
        (missing_parameter, PackageError, "matmul .* has no y"),
        (described_output_absent, PackageError, r"expected the outputs \['z'\], found \['y'\]"),
        (described_state_wider, PackageError, "state 'total' another shape"),
        (palette_of_another_shape, PackageError, "decompresses to the wrong shape"),
        (unknown_op, UnsupportedError, "no op teleport"),
        (unknown_parameter, UnsupportedError, "softmax 'y' has the parameter warmth"),
        (enormous_result, UnsupportedError, "needs 33,554,432 GiB"),
        (neural_network, UnsupportedError, "found a model of type neuralNetwork"),
    ],
)
def test_a_bad_program_is_refused_at_load(package, damage, error, message):
    with editing(package) as program:
        damage(program)
    with pytest.raises(error, match=message) as caught:
        load(package)
    assert str(package) in str(caught.value)


@pytest.fixture(scope="module")
def with_file(original, tmp_path_factory):
    """`with_file(name, change)` is the package with one file's bytes changed."""
    scratch = shutil.copytree(original, tmp_path_factory.mktemp("fuzz") / "copy.mlpackage")

    def write(name, change):
        for each in ("Manifest.json", MODEL, WEIGHTS):
            data = bytearray((original / each).read_bytes())
            (scratch / each).unlink()
            (scratch / each).write_bytes(change(data) if each == name else data)
        return scratch

    return write


@given(name=st.sampled_from([MODEL, WEIGHTS]), share=st.floats(0, 1, exclude_max=True))
def test_a_file_cut_off_anywhere_is_refused(with_file, name, share):
    with pytest.raises(PackageError, match=name):
        load(with_file(name, lambda data: data[: int(share * len(data))]))


@settings(max_examples=1000)
@given(name=st.sampled_from([MODEL, MODEL, WEIGHTS, "Manifest.json"]), seed=st.integers(0))
def test_changed_bytes_give_a_result_or_our_own_error(with_file, name, seed):
    random = np.random.default_rng(seed)

    def change(data):
        for place in random.integers(len(data), size=random.integers(1, 3)):
            data[place] ^= 1 << random.integers(8)
        return data

    package = with_file(name, change)
    try:
        model = load(package)
        outcome = model.predict(INPUTS, model.make_state())
    except mlprogram.Error as error:
        outcome = str(error)
    assert isinstance(outcome, dict) or str(package) in outcome


json_values = st.recursive(
    st.none() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("path"), inner),
)


@given(root=st.just("root") | json_values, entry=json_values)
def test_a_manifest_of_any_other_form_is_refused(with_file, root, entry):
    manifest = json.dumps({"rootModelIdentifier": root, "itemInfoEntries": {"root": entry}})
    with pytest.raises(PackageError):
        load(with_file("Manifest.json", lambda _: manifest.encode()))


@given(bits=st.sampled_from([1, 2, 3, 4, 6, 8]), count=st.integers(1, 40), signed=st.booleans())
def test_bit_streams_unpack_as_coremltools_packs_them(bits, count, signed):
    signed = signed and bits == 4
    low = -(2 ** (bits - 1)) if signed else 0
    values = np.random.default_rng(count).integers(low, low + 2**bits, count)
    values = values.astype(np.int8 if signed else np.uint8)
    packed = ct.optimize._utils.pack_elements_into_bits(values, bits)
    np.testing.assert_array_equal(unpack_bits(packed, bits, count, signed=signed), values)
    with pytest.raises(ValueError, match=f"do not hold {count} values"):
        unpack_bits(packed[:-1], bits, count)
