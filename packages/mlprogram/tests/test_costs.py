"""Counting a function's cost. Multiply-adds are held to torch's own counter."""

import numpy as np
import pytest
from lint_cases import palettized
from lint_graphs import Graph, accumulate, mb, project, ranged, state, tensor, types, weights

import mlprogram

torch = pytest.importorskip("torch")
functional, ones = torch.nn.functional, torch.ones

PRODUCTS = {
    "linear": (
        Graph(lambda x: project(x, 7), [tensor(2, 3, 5)]),
        lambda: functional.linear(ones(2, 3, 5), ones(7, 5)),
    ),
    "matmul": (
        Graph(
            lambda a, b: mb.matmul(x=a, y=b, transpose_x=True), [tensor(4, 5, 3), tensor(1, 5, 7)]
        ),
        lambda: ones(4, 3, 5) @ ones(1, 5, 7),
    ),
    "conv": (
        Graph(
            lambda x: mb.conv(x=x, weight=weights(6, 2, 3), groups=2, strides=[2]),
            [tensor(1, 4, 21)],
        ),
        lambda: functional.conv1d(ones(1, 4, 21), ones(6, 2, 3), groups=2, stride=2),
    ),
    "conv_transpose": (
        Graph(
            lambda x: mb.conv_transpose(x=x, weight=weights(4, 6, 3), strides=[2]),
            [tensor(1, 4, 21)],
        ),
        lambda: functional.conv_transpose1d(ones(1, 4, 21), ones(4, 6, 3), stride=2),
    ),
    "einsum": (
        Graph(
            lambda a, b: mb.einsum(values=(a, b), equation="nchw,nwhu->nchu"),
            [tensor(2, 3, 4, 5), tensor(2, 5, 4, 7)],
        ),
        lambda: torch.einsum("nchw,nwhu->nchu", ones(2, 3, 4, 5), ones(2, 5, 4, 7)),
    ),
    "attention": (
        Graph(
            lambda q, k, v: mb.scaled_dot_product_attention(query=q, key=k, value=v),
            [tensor(2, 3, 8), tensor(2, 5, 8), tensor(2, 5, 4)],
        ),
        lambda: (ones(2, 3, 8) @ ones(2, 8, 5)).softmax(-1) @ ones(2, 5, 4),
    ),
}


def cost(graph, folder):
    return mlprogram.count_cost(graph.save(folder / "m.mlpackage"))


@pytest.mark.parametrize("name", PRODUCTS)
def test_multiply_adds_are_half_of_torchs_flops(tmp_path, name):
    from torch.utils.flop_counter import FlopCounterMode

    graph, same_in_torch = PRODUCTS[name]
    with FlopCounterMode(display=False) as counter:
        same_in_torch()
    counted = cost(graph, tmp_path)["main"]
    assert (2 * counted.multiply_adds, counted.exact) == (counter.get_total_flops(), True)


def test_weights_count_once_and_as_stored(tmp_path):
    def body(x, total):
        tied = mb.const(val=np.ones((32, 32), np.float16))
        x = mb.linear(x=mb.linear(x=x, weight=tied), weight=tied)
        return accumulate(mb.linear(x=x, weight=palettized((32, 32), (1, 1), bits=4)), total)

    counted = cost(Graph(body, [tensor(1, 32), state(1, 32)]), tmp_path)["main"]
    biases = 3 * 32 * 2  # the converter adds zeros
    assert counted.weight_bytes == 32 * 32 * 2 + 32 * 32 // 2 + 16 * 2 + biases
    assert (counted.state_bytes, counted.multiply_adds) == (64, 3 * 32 * 32)
    assert counted.ops == 8  # with read, add, write, read and mul


def test_each_function_has_its_own_cost(tmp_path):
    costs = cost(Graph(lambda x: project(x), functions=([tensor(8, 32)],)), tmp_path)
    assert {name: each.multiply_adds for name, each in costs.items()} == {
        "main": 1024,
        "other0": 8192,
    }


def test_a_flexible_axis_counts_as_one_and_says_so(tmp_path):
    counted = cost(Graph(lambda x: project(x), [ranged(1, 8, 32)]), tmp_path)["main"]
    assert (counted.multiply_adds, counted.exact) == (1024, False)


@pytest.mark.parametrize("steps", [0, 7, None])
def test_a_loop_counts_every_pass_where_their_number_is_known(tmp_path, steps):
    def body(x, limit):
        def step(index, hidden):
            return mb.add(x=index, y=1), mb.tanh(x=project(hidden))

        def test(index, _):
            return mb.less(x=index, y=mb.squeeze(x=limit) if steps is None else steps)

        return project(mb.while_loop(_cond=test, _body=step, loop_vars=(0, x))[1], 1)

    path = Graph(body, [tensor(1, 32), tensor(1, dtype=types.int32)]).save(tmp_path / "m.mlpackage")
    cost, inside = mlprogram.count_cost(path)["main"], (1 if steps is None else steps) * 32 * 32
    assert (cost.multiply_adds, cost.exact) == (inside + 32, steps is not None)
    # The Neural Engine has no loop, so it gets nothing that is inside one.
    assert mlprogram.assess(path).functions["main"].share == pytest.approx(32 / (inside + 32))
