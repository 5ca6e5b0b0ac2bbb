"""The kernels in C, held to float64 for each instruction set, and life without them."""

import logging
import shlex
import subprocess
import sys
import tracemalloc
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tiny_programs import mb, noise, save, tensor

import mlprogram
from mlprogram.engines.onnx import kernels, runtime
from mlprogram.engines.onnx.encoding import encode
from mlprogram.engines.onnx.graph import constant
from mlprogram.engines.onnx.lowering.registry import kernel
from mlprogram.engines.onnx.weights import widened

pytestmark = pytest.mark.skipif(
    not kernels.instruction_sets(), reason="platform: needs x86-64 Linux, AVX2"
)

WIDTH = 512


@pytest.fixture
def anew(monkeypatch):
    """Makes the engine look for its kernels again, as a new process would."""
    monkeypatch.setattr(kernels, "library", cache(kernels.library.__wrapped__))
    monkeypatch.setattr(runtime, "_sessions", {})


@pytest.fixture(params=["avx2", "avx512f"])
def each_build(request, anew, monkeypatch):
    sets = kernels.instruction_sets()
    if request.param not in sets:
        pytest.skip(f"platform: this processor lacks {request.param}")
    chosen = sets if request.param == "avx512f" else tuple(n for n in sets if n != "avx512f")
    monkeypatch.setattr(kernels, "instruction_sets", lambda: chosen)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")


def run(name, *operands, settings=()):
    values = [None if each is None else constant(each) for each in operands]
    encoded = encode([kernel(name, *values, settings=settings)])
    return runtime.Session(encoded, spins=False).run(**encoded.weights)[0]


def stored(random, *shape):
    """A weight in one of the three formats."""
    values = random.normal(size=shape).astype(np.float32)
    upper_halves = (values.view(np.uint32) >> 16).astype(np.uint16)
    return [values, values.astype(np.float16), upper_halves][random.integers(3)]


def near(random, *edges):
    """A size on either side of one at which a kernel's loops change."""
    return max(1, int(random.choice(edges) + random.integers(-1, 2)))


@pytest.mark.usefixtures("each_build")
def test_linear_at_the_edges_of_its_blocks():
    random = np.random.default_rng(0)
    for _ in range(150):
        rows, depth = near(random, 1, 4, 12, 16, 32, 128, 170), near(random, 1, 16, 48, 256, 530)
        outputs = near(random, 1, 4, 12, 70, 576, 1200)
        x, weight = noise(1, rows, depth, seed=rows), stored(random, outputs, depth)
        bias = noise(outputs) if random.integers(2) else None
        expected = np.float64(x) @ widened(weight).T + (0 if bias is None else bias)
        assert_allclose(run("Linear", x, weight, bias), expected, atol=2e-4)


@pytest.mark.usefixtures("each_build")
def test_convolve_at_the_edges_of_its_blocks():
    random = np.random.default_rng(1)
    for _ in range(150):
        taps, dilation, rows = (int(random.choice(n)) for n in ([1, 2, 7], [1, 3], [1, 3]))
        channels, outputs = near(random, 1, 37, 128), near(random, 1, 12, 576)
        width = near(random, 1, 16, 32, 128)
        x = noise(1, channels, rows, width + dilation * (taps - 1), seed=width)
        weight, bias = stored(random, outputs, channels, 1, taps), noise(outputs)
        windows = np.stack([x[0, ..., t * dilation :][..., :width] for t in range(taps)], axis=1)
        expected = np.tensordot(np.float64(widened(weight)[:, :, 0]), windows) + bias[:, None, None]
        found = run("Convolve", x, weight, bias, settings=[dilation])
        assert_allclose(found, expected[None], atol=3e-4)


def attention(queries, keys, values, mask):
    scores = np.float64(queries) @ keys.swapaxes(-1, -2) + mask
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    return shares / shares.sum(-1, keepdims=True) @ values


def attend(queries, keys, values, mask, is_channels_first, repeats=1):
    turn = (lambda x: x.swapaxes(-1, -2).copy()) if is_channels_first else (lambda x: x)
    operands = map(turn, (queries, keys, values))
    return turn(run("Attend", *operands, mask, settings=[is_channels_first, repeats]))


@pytest.mark.usefixtures("each_build")
def test_attend_at_the_edges_of_its_blocks():
    random = np.random.default_rng(2)
    for case in range(160):
        rows, repeats = near(random, 1, 4, 8, 16, 32, 40), int(random.choice([1, 1, 3]))
        count, depth = near(random, 1, 12, 32, 240, 500), near(random, 1, 16, 64)
        width = int(random.choice([1, 13, 32, 96, 512]))
        queries, keys = noise(2, rows * repeats, depth, seed=case), noise(2, count, depth, seed=1)
        values = noise(2, count, width, seed=2)
        mask = [None, noise(1, count), noise(rows, count)][random.integers(3)]
        if mask is not None:
            mask[mask < 0] = -1e4
            mask[:, : count // 2] = -np.inf  # at times a whole block of keys
            mask[:, -1] = 0
        repeated = 0 if mask is None else np.resize(mask, (rows * repeats, count))
        found = attend(queries, keys, values, mask, case % 2, repeats)
        assert_allclose(found, attention(queries, keys, values, repeated), atol=2e-5)


@pytest.mark.usefixtures("each_build")
@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_attend_hides_no_value_that_is_not_finite_even_under_the_mask(rows, special):
    for spoilt in range(4):
        shapes = (rows, 32), (300, 32), (300, 32), (rows, 300)
        operands = [noise(*shape, seed=seed) for seed, shape in enumerate(shapes)]
        operands[3][:, 1:] = -1e4
        operands[spoilt][-1, -1] = special
        with np.errstate(all="ignore"):
            expected = np.isfinite(attention(*operands))
        assert_array_equal(np.isfinite(attend(*operands, is_channels_first=False)), expected)


@pytest.mark.usefixtures("each_build")
@pytest.mark.parametrize("compiler", ["cc", "false"])
@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize("form", ["one op", "positions first", "channels first"])
def test_a_row_that_is_wholly_masked_is_as_numpys(form, rows, compiler, tmp_path, monkeypatch):
    def build(q, k, v, mask):
        if form == "one op":
            return mb.scaled_dot_product_attention(query=q, key=k, value=v, attn_mask=mask)
        turned = form == "channels first"
        scores = mb.matmul(x=q, y=k, transpose_x=turned, transpose_y=not turned)
        shares = mb.softmax(x=mb.add(x=scores, y=mask))
        return mb.matmul(x=v, y=shares, transpose_y=True) if turned else mb.matmul(x=shares, y=v)

    sizes = rows, 300, 300
    # In 64ths, so that a score is exact in any order of summing, until the mask is added.
    q, k, v = (np.round(noise(1, n, 64, seed=i) * 32) / 64 for i, n in enumerate(sizes))
    if form == "channels first":
        q, k, v = (each.swapaxes(1, 2) for each in (q, k, v))
    inputs = {"q": q, "k": k, "v": v, "mask": np.zeros((1, rows, 300), np.float32)}
    package = save(tmp_path, build, *(tensor(*each.shape) for each in inputs.values()))
    monkeypatch.setenv("CC", compiler)
    models = [mlprogram.load(package, engine=engine) for engine in ("onnx", "numpy")]
    for low in (-1e4, -65504, -1e6, -1e9, -1e12, np.finfo(np.float32).min, -np.inf):
        for future in (low, -np.inf):  # padding alone, and under a causal mask
            inputs["mask"][0, -1] = np.repeat([low, future], 150)
            (found,), (expected,) = (model.predict(inputs).values() for model in models)
            assert_allclose(found, expected, atol=1e-5, err_msg=f"{low}, {future}")


def test_rounding_gives_numpys_bits():
    halves = np.arange(2**16 - 1, dtype=np.uint16).view(np.float16).astype(np.float32)
    with np.errstate(all="ignore"):
        ties = np.append((halves[1:] + halves[:-1]) / 2, np.float32([65520, 1e9]))
        values = np.stack([halves[1:], *(np.nextafter(ties, to)[2:] for to in (ties, 0, np.inf))]).T
        expected = values.astype(np.float16).astype(np.float32)
    assert_array_equal(kernels.round_to_fp16(values), expected, strict=True)
    assert_array_equal(kernels.round_to_fp16(values[-1, 1, ...]), expected[-1, 1], strict=True)


@pytest.mark.usefixtures("each_build")
@pytest.mark.parametrize("rows", [1, 13])
def test_every_half_is_widened_exactly(rows):
    codes = np.arange(2**16, dtype=np.uint16).reshape(-1, 1)
    x = np.eye(1, 17, dtype=np.float32).repeat(rows, axis=0)
    for dtype in (np.float16, np.uint16):
        weight = np.pad(codes, [(0, 0), (0, 16)]).view(dtype)
        assert_array_equal(run("Linear", x, weight)[-1], widened(weight)[:, 0])


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("Linear", [(2, 3), (4, 5)]),
        ("Linear", [(2, 3), (4, 3), (5,)]),
        ("Convolve", [(1, 2, 9), (4, 3, 1)]),
        ("Convolve", [(2, 3, 9), (4, 3, 1)]),
        ("Convolve", [(1, 3, 2), (4, 3, 3)]),
        ("Attend", [(2, 4, 3), (1, 5, 3), (1, 5, 3)]),
        ("Attend", [(4, 3), (5, 3), (6, 3)]),
        ("Attend", [(4, 3), (5, 3), (5, 513)]),
        ("Attend", [(4, 3), (5, 3), (5, 3), (2, 5)]),
        ("Attend", [(4, 3), (5, 3), (5, 3), (4, 1)]),
    ],
)
def test_operands_that_do_not_fit_are_refused(name, shapes):
    with pytest.raises(runtime.SessionError, match=r"not fit|wider than"):
        run(name, *(noise(*shape) for shape in shapes), settings=[name != "Attend", 1])


def bfloat16(values):
    return (values.view(np.uint32) & 0xFFFF0000).view(np.float32)


TABLE = noise(WIDTH, WIDTH, seed=1) / 32
FROM_BFLOAT16 = bfloat16(noise(WIDTH, WIDTH, seed=2) / 32)
ALMOST = bfloat16(noise(WIDTH, WIDTH, seed=3) / 32)
ALMOST[-1, -1] = 1 + 2**-9


def check(model):
    ids = np.int32([3, WIDTH - 1])
    expected = TABLE[ids] @ TABLE.T @ FROM_BFLOAT16.T @ ALMOST.T
    assert_allclose(model.predict({"ids": ids})["y"], expected, atol=1e-6)


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """A tied fp16 table, an fp32 weight that bfloat16 holds, and one that it does not quite."""

    def build(ids):
        table = mb.const(val=TABLE.astype(np.float16))
        x = mb.cast(x=mb.linear(x=mb.gather(x=table, indices=ids), weight=table), dtype="fp32")
        return mb.linear(x=mb.linear(x=x, weight=FROM_BFLOAT16), weight=ALMOST, name="y")

    return save(tmp_path_factory.mktemp("tied"), build, tensor(2, dtype="int32"))


def test_weights_take_two_bytes_each_where_that_loses_nothing(package):
    mlprogram.load(package, engine="onnx")  # so that imports are not counted
    tracemalloc.start()
    model = mlprogram.load(package, engine="onnx")
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held / WIDTH**2 == pytest.approx(2 + 2 + 4, abs=0.5)
    check(model)


def test_numpy_can_take_over_the_narrow_weights(package, monkeypatch):
    monkeypatch.setattr("mlprogram.engines.onnx.encoding._OPSETS", {"": 999})
    check(mlprogram.load(package, engine="onnx"))


@pytest.mark.usefixtures("anew")
@pytest.mark.parametrize(
    ("compiler", "cause"),
    [
        ("no-such-compiler", "Install a C compiler"),
        ("false", "'false' did not compile them"),
        ("true", "No such file"),
        ('"unclosed', "No closing quotation"),
    ],
)
def test_the_engine_runs_without_a_compiler(
    package, compiler, cause, monkeypatch, tmp_path, caplog
):
    caplog.set_level(logging.INFO, "mlprogram")
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("MLPROGRAM_CACHE", str(tmp_path))
    check(mlprogram.load(package, engine="onnx"))
    assert [cause in each.message for each in caplog.records] == [True]
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("anew")
def test_a_cache_that_cannot_be_written_only_costs_the_kernels(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MLPROGRAM_CACHE", str(tmp_path / "file/cache"))
    assert kernels.library() is None


@pytest.fixture
def calls(monkeypatch, tmp_path):
    """A file that gains a line at each call of the compiler, which here only copies."""
    calls, compiler = tmp_path / "calls", tmp_path / "a compiler"
    copy = f'while [ "$1" != -o ]; do shift; done; cp {shlex.quote(str(kernels.library()))} "$2"'
    compiler.write_text(f"echo >> {shlex.quote(str(calls))}; {copy}")
    monkeypatch.setenv("CC", shlex.join(["sh", str(compiler)]))
    return calls


def test_a_library_is_compiled_once_and_again_if_it_does_not_load(calls, monkeypatch, tmp_path):
    monkeypatch.setenv("MLPROGRAM_CACHE", str(tmp_path / "кэш 1"))
    find = kernels.library.__wrapped__
    path = find()
    assert (find(), calls.read_text()) == (path, "\n")

    monkeypatch.setenv("MLPROGRAM_CACHE", str(tmp_path))
    (tmp_path / path.name).write_bytes(kernels._sealed(b"from another machine"))
    assert (find().read_bytes(), calls.read_text()) == (path.read_bytes(), "\n\n")


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda whole: whole[: len(whole) // 4], id="cut off"),
        pytest.param(lambda whole: whole[:4096].ljust(len(whole), b"\0"), id="zeroed"),
        pytest.param(lambda whole: b"", id="empty"),
    ],
)
def test_a_damaged_library_is_compiled_again(damage, calls, monkeypatch, tmp_path):
    monkeypatch.setenv("MLPROGRAM_CACHE", str(tmp_path / "cache"))
    # In another process, since loading such a library ends in a bus error.
    find = [sys.executable, "-c", f"from {kernels.__name__} import library; assert library()"]
    subprocess.run(find, check=True)
    (path,) = (tmp_path / "cache").iterdir()
    path.write_bytes(damage(whole := path.read_bytes()))
    subprocess.run(find, check=True)
    assert (path.read_bytes(), calls.read_text()) == (whole, "\n\n")
