"""The text of a compiled model: every form of its grammar, its limits, and damage to it."""

import re
import sys

import numpy as np
import pytest
from compiled_checks import reprinted
from compiled_texts import NEW_STYLE, OLD_STYLE
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as arrays

import mlprogram
from mlprogram.dtypes import SUB_BYTE_BITS, storage_dtype
from mlprogram.reader.mlmodelc import parser
from mlprogram.reader.mlmodelc.parser import ProgramText
from mlprogram.reader.mlpackage.decode import ProtoReader

DTYPES = [*SUB_BYTE_BITS, "bool", "float16", "float32", "int8", "int16", "int32", "uint32"]


def program(statements):
    return f"program(1.3)\n{{\n    func main<ios18>() {{\n{statements}\n        }} -> (y);\n}}"


def parse(text):
    return reprinted(ProgramText(text, "model.mil"))


@pytest.fixture
def model(tmp_path):
    def write(text):
        (path := tmp_path / "a.mlmodelc").mkdir(exist_ok=True)
        (path / "model.mil").write_bytes(text.encode(errors="surrogateescape"))
        return path

    return write


@pytest.mark.parametrize("text", [NEW_STYLE, OLD_STYLE], ids=["new", "old"])
def test_both_styles_print_back_however_they_were_saved(model, text):
    for saved in (text, f"{text}\n", f"\ufeff{text}\n".replace("\n", "\r\n")):
        assert reprinted(ProgramText.read(model(saved) / "model.mil")) == text


@pytest.mark.parametrize("engine", ["numpy", "numpy-fp16", "native"])
def test_blocks_states_ranges_and_defaults_mean_what_they_say(model, engine):
    path, x = model(NEW_STYLE), np.ones((2, 2), np.float32)
    grown = mlprogram.load(path, engine=engine).predict({"x": x})["grown"]
    np.testing.assert_array_equal(grown, [[-4, 11], [4, 5]])
    count = mlprogram.load(path, "count", engine)
    state = count.make_state()
    np.testing.assert_array_equal(count.predict({}, state)["y"], [1.5, -4.5])
    np.testing.assert_array_equal(count.predict({"x": x[0, :1]}, state)["y"], [2, -6])
    with pytest.raises(mlprogram.InputError):
        count.predict({"x": np.ones(5, np.float32)}, state)


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from(DTYPES))
    elements = None
    if bits := SUB_BYTE_BITS.get(dtype):
        low = -8 if dtype == "int4" else 0
        elements = st.integers(low, low + 2**bits - 1)
    shapes = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3)
    return dtype, draw(arrays.arrays(storage_dtype(dtype), shapes, elements=elements))


def literal(value):
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    return value.hex() if isinstance(value, float) else str(value).lower()


@given(tensors())
@settings(max_examples=150)
def test_any_tensor_keeps_its_bits_through_parsing_and_printing(tensor):
    dtype, values = tensor
    type = f"tensor<{dtype.replace('float', 'fp')}, {list(values.shape)}>"
    text = program(f"{type} y = const()[val = {type}({literal(values.tolist())})];")
    for each in (text, parse(text)):
        function = ProtoReader("", None).function("main", ProgramText(each, "").function("main"))
        found = function.body.ops[0].inputs["val"][0].read()
        known = values == values  # a NaN keeps no payload
        assert (found.dtype, found.shape) == (values.dtype, values.shape)
        assert (found == found).tolist() == known.tolist()
        assert found[known].tobytes() == values[known].tobytes()


@given(st.data())
@settings(max_examples=200)
def test_any_edit_is_refused_with_its_place_or_prints_to_a_fixed_point(data):
    words = re.findall(r"\w+|\s+|.", data.draw(st.sampled_from([NEW_STYLE, OLD_STYLE])))
    start = data.draw(st.integers(0, len(words)))
    end = start + data.draw(st.integers(0, 3))
    words[start:end] = data.draw(st.lists(st.sampled_from(words) | st.text(max_size=2), max_size=2))
    refusal = None
    try:
        printed = parse("".join(words))
    except mlprogram.Error as error:
        refusal = str(error)
    assert (
        re.search(r"line \d+, column \d+|opset", refusal) if refusal else parse(printed) == printed
    )


def test_a_program_cut_anywhere_is_refused():
    for end in range(0, len(NEW_STYLE), 13):
        with pytest.raises(mlprogram.PackageError, match=r"line \d+, column \d+"):
            parse(NEW_STYLE[:end])


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("(x = x, y = w);", "(x = x ^y = w);", "expected `,` or `)`, found 'y'"),
        ("[-128, 4]", "[4, ^-129]", "expected a value that int8 holds, found '-129'"),
        ("[-128, 4]", "^[-128]", "expected 2 items in this list, found 1"),
        ("0x1p-24", "^0x1p+16", "expected a value that fp16 holds"),
        ("y = w)", "^x = w)", "'x' is given twice"),
        ("<fp32, [2]> y", "<^fp33, [2]> y", "expected a dtype, found 'fp33'"),
        ("weight.bin", "weight^\udcff.bin", "it is not UTF-8"),
        ('"@model_path/weights/weight.bin"', '^"a', "expected a string that ends on its line"),
        ("(y);\n}", "(y);\n}^}", "expected the end of the file"),
    ],
)
def test_damage_is_named_with_its_line_and_column(model, old, new, words):
    before, after = OLD_STYLE.replace(old, new).split("^")
    lines = before.split("\n")
    place = f"model.mil: line {len(lines)}, column {len(lines[-1]) + 1}: "
    with pytest.raises(mlprogram.PackageError, match=re.escape(place + words)):
        mlprogram.count_cost(model(before + after))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [("y = w)", "y = v)", "reads 'v', which nothing"), ("_path/", "_path/../", "leaves the")],
)
def test_a_program_that_parses_can_still_be_damaged(model, old, new, words):
    with pytest.raises(mlprogram.PackageError, match=words):
        mlprogram.count_cost(model(OLD_STYLE.replace(old, new)))


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("list<" * 10_000, "nested more than 16 deep"),
        ("bool y = cond() {" * 10_000, "nested more than 16 deep"),
        (f"tensor<bool, [{'1, ' * 10_000}1]> y = a();", "more than 32 axes"),
        (f"tensor<bool, [{'9' * 10_000}]> y = a();", "expected a length"),
        (f"bool y = a(x = tensor<bool, [{10**17}]>([true]));", "found 1"),
        (f"bool y = a(x = int32({'9' * 10_000}));", "that int32 holds"),
    ],
    ids=range(6),
)
def test_input_past_a_limit_is_refused(statement, words):
    with pytest.raises(mlprogram.PackageError, match=words):
        parse(program(statement))


def test_a_file_past_the_limit_is_refused_unread(model):
    with (model(OLD_STYLE) / "model.mil").open("ab") as file:
        file.truncate(parser.MAX_BYTES + 1)
    with pytest.raises(mlprogram.UnsupportedError, match="at most 256 MiB"):
        mlprogram.describe(file.name.removesuffix("/model.mil"))


def test_one_function_is_read_without_parsing_the_others():
    text = ProgramText(NEW_STYLE.replace("read_state(", "read_state(("), "model.mil")
    assert text.function("main").opset == "CoreML8"
    with pytest.raises(mlprogram.PackageError, match="line 5"):
        text.function("count")


def test_the_steps_of_parsing_grow_as_the_text_does():
    def steps(count):
        body = NEW_STYLE.partition("x) {\n")[2].rpartition("\n        } ->")[0]
        text, events = program("\n".join([body] * count)), []
        before = sys.getprofile()
        sys.setprofile(lambda *_: events.append(None))
        try:
            ProgramText(text, "").function("main")
        finally:
            sys.setprofile(before)
        return len(events)

    steps(1)  # fills the caches
    assert steps(30) - steps(20) == steps(20) - steps(10)
