"""The kernels in C, held to the `numpy` engine on seeded cases, for each instruction set.

Every tensor and weight gets an allocation of its own here, so `nox -s sanitize` sees each overrun.
"""

import logging
from functools import cache

import numpy as np
import pytest
from memory_programs import Program, literal, stored
from numpy.testing import assert_allclose, assert_array_equal

from mlprogram import InputError
from mlprogram.engines.native import kernels
from mlprogram.engines.native.model import NativeModel
from mlprogram.engines.native.tape import fallback, instructions
from mlprogram.engines.native.weights import Weight
from mlprogram.engines.numpy.model import NumpyModel
from mlprogram.reader.program import Type
from mlprogram.reader.weights import Blob

pytestmark = pytest.mark.skipif(
    not kernels.instruction_sets(), reason="platform: needs x86-64 Linux, AVX2"
)

FORMS = ["FP32", "BF16", "FP16", "INT8", "INT4", "PAL8", "PAL6", "PAL4"]
INTEGERS = Type("int32", None)


@pytest.fixture(scope="module", params=["f16c", "avx512f", "avx512vbmi"], autouse=True)
def _each_build(request):
    sets = kernels.instruction_sets()
    if request.param not in sets:
        pytest.skip(f"platform: this processor lacks {request.param}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "library", cache(kernels.library.__wrapped__))
        patch.setattr(kernels, "instruction_sets", lambda: sets[: sets.index(request.param) + 1])
        patch.setenv("OMP_NUM_THREADS", "3")
        assert kernels.library()
        yield


@pytest.fixture(autouse=True)
def _only_kernels(monkeypatch, caplog):
    """Nothing may be left to NumPy, and nothing shares an allocation."""
    place = instructions.Recording.place_scratch

    def place_apart(recording):
        used = (b for each in recording.instructions for b in instructions._scratch(each))
        for buffer in {each for each in used if each.size != 8}:  # not a shift
            alone = recording.constant(np.full(buffer.size, 0xFF, np.uint8)).buffer
            buffer.base, buffer.offset = alone.base, alone.offset
        return place(recording)

    monkeypatch.setattr(instructions.Recording, "place_scratch", place_apart)
    monkeypatch.setattr(Blob, "mapped", Blob.read)
    monkeypatch.setattr(fallback, "leave_to_numpy", lambda *a: pytest.fail(a[1].op.type))
    monkeypatch.setattr(NativeModel, "_numpy_plan", property(lambda _: pytest.fail("no tape")))
    caplog.set_level(logging.DEBUG, "mlprogram")
    yield
    assert not caplog.get_records("call")


def native(package, function):
    return NativeModel(package, function, kernels.library())


def normal(random, *shape):
    return random.standard_normal(shape, np.float32)


def near(random, *edges):
    """A size on either side of one at which a kernel's loops change."""
    return max(1, int(random.choice(edges) + random.integers(-1, 2)))


def agree(program, atol=0.0, rtol=0.0, **states):
    found, expected = (program.run(engine, **states) for engine in (native, NumpyModel))
    assert_allclose(found, expected, rtol, atol, strict=True)


def weight(program, random, folder, form, *shape):
    """In one of the FORMS. A palette is for the tensor, or for each group of rows."""
    values, halves, ones = normal(random, *shape), Type("float16", shape), [1] * (len(shape) - 1)
    if form in ("FP32", "BF16"):
        return (values.view(np.int32) & (-1 if form == "FP32" else -(2**16))).view(np.float32)
    if form == "FP16":
        return stored(folder, values.astype(np.float16), "float16")
    bits = int(form[-1])
    codes = random.integers(0, 2**bits, shape, np.uint8)
    if form.startswith("INT"):
        data = stored(folder, (codes - 2 ** (bits - 1)).view(np.int8), f"int{bits}")
        scale = literal(normal(random, shape[0], *ones) / 2**bits, "float16")
        return program.add("constexpr_blockwise_shift_scale", halves, data=data, scale=scale)
    groups = random.choice([n for n in (1, 2, 3, shape[0]) if shape[0] % n == 0])
    lut = literal(normal(random, groups, *ones, 2**bits, 1), "float16")
    indices = stored(folder, codes, f"uint{bits}")
    return program.add("constexpr_lut_to_dense", halves, indices=indices, lut=lut)


def format_of(program):
    (step,) = program.load(native)._plan.steps
    return next((each.format for each in step.fixed.values() if isinstance(each, Weight)), "FP32")


@pytest.mark.parametrize("form", FORMS)
def test_linear_at_the_edges_of_its_blocks(form, tmp_path):
    random = np.random.default_rng(FORMS.index(form))
    for _ in range(30):
        rows, depth = near(random, 0, 1, 4, 12, 16, 32, 130), near(random, 1, 32, 64, 256, 1090)
        depth += -depth % 4 * (form[-1] in "46" and form[:3] in "INT PAL")  # rows of whole bytes
        outputs = near(random, 1, 4, 12, 70, 576 if depth < 300 else 32)
        program = Program(x=normal(random, 1, rows, depth))
        matrix = weight(program, random, tmp_path, form, outputs, depth)
        bias = normal(random, outputs) if random.integers(2) else None
        program.add("linear", x="x", weight=matrix, bias=bias)
        assert format_of(program) == form
        is_rounded = multiplies_integers() and form == "PAL4" and rows == 1 and depth % 64 == 0
        agree(program, 5e-4 * depth**0.5 if is_rounded else 2e-4)


def multiplies_integers():
    return "avx512f" not in kernels.instruction_sets()


@pytest.mark.parametrize("depth", [64, 256, 576])
def test_one_position_times_a_4_bit_palette_keeps_more_digits_than_fp16(depth, tmp_path):
    random = np.random.default_rng(depth)
    x = normal(random, 1, depth) * np.repeat(np.float32([1e-3, 1e3, 1]), 256)[:depth]
    program = Program(x=x)
    program.add("linear", x="x", weight=weight(program, random, tmp_path, "PAL4", 66, depth))
    for given in (x, np.abs(x), np.ones_like(x)):
        program.inputs["x"] = given
        found, expected = program.run(native), program.run(NumpyModel)
        assert np.linalg.norm(found - expected) < 2**-12 * np.linalg.norm(expected)
    program.inputs["x"] = np.zeros_like(x)
    assert not program.run(native).any()
    for value in (np.nan, np.inf):
        program.inputs["x"][0, 9] = value
        assert not np.isfinite(program.run(native)).any()


@pytest.mark.parametrize("form", FORMS[2:])
def test_lookups_and_products_see_each_weight_with_numpys_bits(form, tmp_path):
    random = np.random.default_rng(1)
    for rows in (1, 3, 140):
        program = Program(x=np.eye(rows, 140, 70 * (rows == 3), np.float32))
        program.add("linear", x="x", weight=weight(program, random, tmp_path, form, 30, 140))
        agree(program)
    program = Program(ids=np.int32([[29, 0], [-30, -1]]))
    program.add("gather", x=weight(program, random, tmp_path, form, 30, 140), indices="ids")
    assert format_of(program) == form
    agree(program)
    for outside in (30, -31):
        program.inputs["ids"][0, 0] = outside
        with pytest.raises(InputError, match="out of bounds"):
            program.run(native)


@pytest.mark.parametrize("form", ["PAL1", "PAL2", "PAL3"])
@pytest.mark.parametrize(("depth", "held"), [(140, "PAL4"), (6, "PAL4"), (7, "FP16")])
def test_a_narrower_palette_is_held_in_4_bits_with_the_same_values(form, depth, held, tmp_path):
    program = Program(x=np.eye(depth, dtype=np.float32))
    matrix = weight(program, np.random.default_rng(depth), tmp_path, form, 9, depth)
    program.add("linear", x="x", weight=matrix)
    assert format_of(program) == held
    agree(program)


def test_every_integer_at_every_scale_is_rounded_to_fp16_as_in_numpy(tmp_path):
    scales = np.arange(0x5FFF, dtype=np.uint16).view(np.float16)  # from 0, up to 511.5
    data = np.tile(np.arange(-128, 128, dtype=np.int8), (len(scales), 1))
    program = Program(ids=np.arange(len(scales), dtype=np.int32))
    sources = {"data": stored(tmp_path, data, "int8"), "scale": literal(scales[:, None], "float16")}
    table = program.add("constexpr_blockwise_shift_scale", Type("float16", data.shape), **sources)
    program.add("gather", x=table, indices="ids")
    assert format_of(program) == "INT8"
    assert_array_equal(program.run(native), (data * scales[:, None].astype("f")).astype("e"))


@pytest.mark.parametrize(
    ("dtype", "depth", "scale", "offset"),
    [
        pytest.param("int8", 8, np.full((4, 2), 0.3), None, id="blocks"),
        pytest.param("int8", 4, np.arange(4)[None], None, id="columns"),
        pytest.param("int8", 8, np.full((4, 1), 0.3), np.ones((4, 1)), id="an offset"),
        pytest.param("int8", 8, np.full((4, 1), 2e4), None, id="overflow"),
        pytest.param("int4", 7, np.full((4, 1), 0.3), None, id="half a byte over"),
    ],
)
def test_a_form_that_the_kernels_cannot_read_is_held_as_fp16(dtype, depth, scale, offset, tmp_path):
    data = stored(tmp_path, np.random.default_rng(0).integers(-8, 8, (4, depth), np.int8), dtype)
    offset = None if offset is None else literal(offset, "int8")
    program, sources = Program(ids=np.int32([3, 1])), {"data": data, "offset": offset}
    sources["scale"] = literal(scale, "float16")
    table = program.add("constexpr_blockwise_shift_scale", Type("float16", (4, depth)), **sources)
    program.add("gather", x=table, indices="ids")
    assert format_of(program) == "FP16"
    agree(program)


def test_conv_at_the_edges_of_its_blocks(tmp_path):
    random = np.random.default_rng(2)
    for case in range(100):
        taps, dilation, rows, items = map(random.choice, ([1, 2, 7], [1, 3], [1, 3], [1, 1, 2]))
        channels, outputs = near(random, 1, 37, 128), near(random, 1, 12, 50, 50, 576)
        width = near(random, 0, 16, 32, 128) + dilation * (taps - 1)
        program = Program(x=normal(random, items, channels, rows, width))
        shape = outputs, channels, 1, int(taps)
        matrix = weight(program, random, tmp_path, FORMS[case % len(FORMS)], *shape)
        bias = normal(random, outputs)
        program.add("conv", x="x", weight=matrix, bias=bias, dilations=[1, dilation])
        agree(program, 3e-4)


def test_conv_with_any_strides_groups_and_padding(tmp_path):
    random = np.random.default_rng(12)
    for case in range(200):
        rank, items, groups = map(random.choice, ([1, 2, 2], [1, 1, 2], [1, 1, 2, 5]))
        taps, strides, dilations = random.integers(1, 4, (3, rank)).tolist()
        channels, outputs = near(random, 0, 1, 40), groups * near(random, 0, 1, 13)
        sizes = [near(random, 9, 16, 34) for _ in range(rank)]
        program = Program(x=normal(random, items, groups * channels, *sizes))
        shape = int(outputs), channels, *taps
        program.add(
            "conv",
            x="x",
            weight=weight(program, random, tmp_path, FORMS[case % len(FORMS)], *shape),
            bias=normal(random, outputs),
            strides=strides,
            dilations=dilations,
            groups=int(groups),
            pad_type=literal(random.choice(["valid", "same", "same_lower", "custom"]), str),
            pad=random.integers(0, 3, 2 * rank).tolist(),
        )
        agree(program, 3e-4)


def test_matmul_in_every_layout():
    random = np.random.default_rng(3)
    for _ in range(100):
        rows, depth, columns = (near(random, 1, 4, 13, 70) for _ in range(3))
        turns = random.integers(2, size=2).astype(bool)
        x, y = (
            normal(random, *[(), (2, 1), (3,), (2, 3)][random.integers(4)], *last[:: 1 - 2 * turn])
            for last, turn in zip(((rows, depth), (depth, columns)), turns, strict=True)
        )
        program = Program(x=x, y=y)
        program.add("matmul", x="x", y="y", transpose_x=turns[0], transpose_y=turns[1])
        agree(program, 5e-5)


def attention(q, k, v, mask, *, is_turned=False, is_cached=False):
    """Returns the program, and its states. The mask's rows repeat down the queries."""
    (heads, queries, _), keys = q.shape, k.shape[1]
    q, k, v = (each.swapaxes(1, 2).copy() if is_turned else each for each in (q, k, v))
    states = {"k": k, "v": v} if is_cached else {}
    inputs = {"q": q} | ({} if is_cached else {"k": k, "v": v})
    program = Program({name: each.shape for name, each in states.items()}, **inputs)
    k, v = (program.add("read_state", input=name) if is_cached else name for name in "kv")
    scores = program.add("matmul", x="q", y=k, transpose_x=is_turned, transpose_y=not is_turned)
    if mask is not None:
        program.inputs["mask"] = mask
        scores = program.add("reshape", x=scores, shape=[heads, -1, len(mask), keys])
        scores = program.add("add", x=scores, y="mask")
    shares = program.add("reshape", x=program.add("softmax", x=scores), shape=[heads, queries, -1])
    factors = {"x": v, "y": shares, "transpose_y": True} if is_turned else {"x": shares, "y": v}
    program.add("matmul", **factors)
    return program, states


@pytest.fixture
def emitted(monkeypatch):
    names, emit = [], instructions.Recording.emit
    monkeypatch.setattr(instructions.Recording, "emit", lambda *a: names.append(a[1]) or emit(*a))
    return names


def test_attention_at_the_edges_of_its_blocks(emitted):
    random = np.random.default_rng(4)
    for case in range(160):
        rows, repeats = near(random, 1, 1, 4, 8, 16, 32, 40), random.choice([1, 1, 3])
        keys, depth = near(random, 1, 12, 32, 96, 300), random.choice([1, 17, 64, 64, 512])
        q, k = (
            normal(random, 2, rows * repeats, depth) / int(depth) ** 0.5,
            normal(random, 2, keys, depth),
        )
        v = normal(random, 2, keys, random.choice([1, 13, 32, 96, 512]))
        mask = [None, normal(random, 1, keys), normal(random, rows, keys)][random.integers(3)]
        for row in [] if mask is None else mask:  # a window, with fallback
            first, last = np.sort(random.integers(keys, size=2))
            row[row < 0] = row[:first] = row[last:] = random.choice([-1e4, -np.inf])
            row[last] = 0
        program, states = attention(q, k, v, mask, is_turned=case % 3 == 0, is_cached=case % 2)
        agree(program, 2e-5, **states)
    assert emitted.count("ATTEND") == 160


def masked_case(rows, keys=300):
    """Only the first 20 keys are visible. In 64ths, so that a score is exact in any order."""
    random = np.random.default_rng(rows)
    q, k, v = (np.round(normal(random, 1, n, 32) * 32) / 64 for n in (rows, keys, keys))
    return [q, k, v, np.tile(np.float32(np.arange(keys) >= 20) * -1e4, (rows, 1))]


@pytest.mark.parametrize("rows", [2, 20])
def test_attention_does_not_read_the_masked_part_of_a_cache(rows):
    program, states = attention(*masked_case(rows), is_cached=True)
    model = program.load(native)
    state = model.make_state()
    for name, values in states.items():
        state.write_state(name, values)
        state._halves[name][20 * 32 : -1] = np.nan  # behind the back of the state's bound
    (found,) = model.predict(program.inputs, state).values()
    assert_allclose(found, program.run(NumpyModel, **states), atol=1e-6)


@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf, 6e4, -6e4])
def test_what_could_come_out_from_under_the_mask_does(rows, is_cached, special):
    for spoilt in range(4):
        operands = masked_case(rows)
        operands[spoilt].flat[-1] = special
        program, states = attention(*operands, is_cached=is_cached)
        agree(program, 1e-2 if np.isfinite(special) else 1e-5, **states)  # scores of 1e4 are coarse


def test_a_key_that_a_call_writes_can_come_out_from_under_the_mask_too():
    q, k, v, mask = masked_case(1)
    program, states = attention(q, k, v, mask, is_cached=True)
    program.inputs["key"], reading, program.ops = q * 4000, program.ops, program.ops[:]
    old = program.add("read_state", input="k")
    new = program.add("slice_update", x=old, update="key", begin=[0, 99, 0], end=[1, 100, 32])
    program.add("write_state", None, input="k", data=new)
    program.ops = program.ops[len(reading) :] + reading
    assert_allclose(program.run(native, **states), v[:, 99:100], atol=1e-6)


@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize("low", [-1e4, -65504, -1e6, -1e12, np.finfo(np.float32).min, -np.inf])
def test_a_row_that_is_wholly_masked_is_as_numpys(rows, low):
    for future in (low, -np.inf):  # padding alone, and under a causal mask
        q, k, v, mask = masked_case(rows)
        mask[-1] = np.repeat([low, future], 150)
        agree(attention(q, k, v, mask)[0], 1e-5)


@pytest.mark.parametrize(
    ("name", "atol"),
    [
        *((name, 0) for name in ("abs", "floor", "log", "round", "sqrt", "tanh")),
        *((name, 1e-37) for name in ("erf", "exp", "sigmoid", "silu")),
        *((name, 1e-7) for name in ("sin", "cos")),
        ("gelu", 1e-6),
    ],
)
def test_a_function_over_all_magnitudes(name, atol):
    every_half = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    with np.errstate(invalid="ignore"):
        program = Program(x=every_half * np.float32([[1.0001], [13], [1e-30], [1e30]]))
    program.add(name, x="x")
    agree(program, atol, 6e-7)


def test_rounding_gives_numpys_bits_for_features_and_states():
    halves = np.arange(2**16 - 1, dtype=np.uint16).view(np.float16).astype(np.float32)
    with np.errstate(all="ignore"):
        ties = np.append((halves[1:] + halves[:-1]) / 2, np.float32([65520, 1e9]))
        values = np.stack([halves[1:], *(np.nextafter(ties, to)[2:] for to in (ties, 0, np.inf))]).T
        expected = values.astype(np.float16).astype(np.float32)
    program = Program({"kept": values.shape}, x=values)
    program.add("identity", Type("float16", None), x="x")
    assert_array_equal(program.run(native), expected, strict=True)
    state = program.load(native).make_state()
    state.write_state("kept", values)
    assert_array_equal(state.read_state("kept"), expected, strict=True)


def test_random_chains_of_views_elementwise_ops_and_reductions():
    """The values are small whole numbers, so the order of a sum cannot show."""
    random = np.random.default_rng(5)
    for _ in range(150):
        shape = [near(random, 1, 4, 16, 33) for _ in range(3)]
        program = Program(x=random.integers(-3, 4, shape).astype(np.float32), at=np.int32([-1]))
        x = "x"
        for _ in range(random.integers(1, 14)):
            axis, order = int(random.integers(3)), random.permutation(3).tolist()
            match random.integers(8):
                case 0:
                    x, shape = program.add("transpose", x=x, perm=order), [shape[i] for i in order]
                case 1:
                    shape = [shape[i] for i in order]
                    x = program.add("reshape", x=x, shape=shape)
                case 2:
                    begin = [int(random.integers(size)) // 2 for size in shape]
                    steps = random.integers(1, 3, 3).tolist()
                    x = program.add("slice_by_index", x=x, begin=begin, end=shape, stride=steps)
                    shape = list(map(len, map(range, begin, shape, steps)))
                case 3:
                    other = program.add("abs", x=x)
                    x = program.add("concat", values=(other, x), axis=axis, interleave=axis == 1)
                    shape[axis] *= 2
                case 4:
                    name = f"reduce_{random.choice(['sum', 'max', 'min', 'sum_square'])}"
                    source = program.add("clip", x=x, alpha=-3.0, beta=3.0)
                    source = program.add("abs", x=source) if random.integers(2) else source
                    total = program.add(name, x=source, axes=order[: axis + 1], keep_dims=True)
                    x = program.add("sub", x=source, y=total)
                case 5:
                    parts = tuple("at" if i == axis else [0] for i in range(3))
                    begin = program.add("concat", INTEGERS, values=parts, axis=0)
                    size = [1 if i == axis else -1 for i in range(3)]
                    last = program.add("slice_by_size", x=x, begin=begin, size=size)
                    x = program.add("maximum", x=x, y=last)
                case _:
                    for _ in range(random.choice([1, 30])):
                        row = random.integers(-3, 4, shape[axis:]).astype(np.float32)
                        x = program.add(str(random.choice(["add", "minimum"])), x=x, y=row)
        agree(program)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("linear", {"x": (2, 3), "weight": (4, 5)}),
        ("conv", {"x": (1, 2, 9), "weight": (4, 3, 1)}),
        ("conv", {"x": (1, 3, 2), "weight": (4, 3, 3)}),
        ("matmul", {"x": (2, 3), "y": (4, 5)}),
        ("matmul", {"x": (2, 2, 3), "y": (3, 3, 5)}),
        ("add", {"x": (2, 3), "y": (2,)}),
        ("scaled_dot_product_attention", {"query": (4, 3), "key": (5, 3), "value": (6, 3)}),
    ],
)
def test_operands_that_do_not_fit_are_refused_in_numpys_words(name, shapes):
    program = Program(**{key: np.ones(shape, np.float32) for key, shape in shapes.items()})
    program.add(name, **{key: key for key in shapes})
    with pytest.raises(InputError) as expected:
        program.run(NumpyModel)
    with pytest.raises(InputError) as found:
        program.run(native)
    assert str(found.value) == str(expected.value)
