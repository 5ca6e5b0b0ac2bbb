"""Recurrent layers. x: [steps, batch, in], and each state is [batch, hidden]."""

from collections.abc import Callable

import numpy as np

from mlprogram.ops.activation import relu, scaled_tanh, sigmoid, sigmoid_hard
from mlprogram.ops.linear import linear
from mlprogram.ops.registry import Arrays, op
from mlprogram.types import Array

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "hard_sigmoid": sigmoid_hard,
    "linear": lambda x: x,
    "relu": relu,
    "scaled_tanh": scaled_tanh,
    "sigmoid": sigmoid,
    "sigmoid_hard": sigmoid_hard,
    "tanh": np.tanh,
}


@op
def rnn(
    x: Array,
    initial_h: Array,
    weight_ih: Array,
    weight_hh: Array,
    bias: Array | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    activation: str = "tanh",
) -> Arrays:
    (act,) = _activations(activation)

    def cell(given: Array, h: Array) -> Arrays:
        return (act(given + h @ weight_hh.T),)

    return _scan(cell, linear(x, weight_ih, bias), (initial_h,), direction, output_sequence)


@op
def gru(
    x: Array,
    initial_h: Array,
    weight_ih: Array,
    weight_hh: Array,
    bias: Array | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    recurrent_activation: str = "sigmoid",
    activation: str = "tanh",
    reset_after: bool = False,
    input_bias: Array | None = None,
) -> Arrays:
    """The gates are reset, output, update.

    The reset gate scales the state before its product, or with `reset_after` the product and bias.
    """
    gate, act = _activations(recurrent_activation, activation)
    weights = np.split(weight_hh, 3)
    biases = np.split(np.zeros(len(weight_hh), np.float32) if bias is None else bias, 3)

    def cell(given: Array, h: Array) -> Arrays:
        x_reset, x_output, x_update = np.split(given, 3, -1)
        reset = gate(x_reset + linear(h, weights[0], biases[0]))
        update = gate(x_update + linear(h, weights[2], biases[2]))
        if reset_after:
            recalled = reset * linear(h, weights[1], biases[1])
        else:
            recalled = linear(reset * h, weights[1], biases[1])
        return ((1 - update) * act(x_output + recalled) + update * h,)

    inputs = linear(x, weight_ih, input_bias)
    return _scan(cell, inputs, (initial_h,), direction, output_sequence)


@op
def lstm(
    x: Array,
    initial_h: Array,
    initial_c: Array,
    weight_ih: Array,
    weight_hh: Array,
    bias: Array | None = None,
    peephole: Array | None = None,
    weight_ih_back: Array | None = None,
    weight_hh_back: Array | None = None,
    bias_back: Array | None = None,
    peephole_back: Array | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    recurrent_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    activation: str = "tanh",
    clip: float | None = None,
) -> Arrays:
    """The gates are input, forget, output, cell. Two directions lie side by side in each state."""
    gate, cell_act, act = _activations(recurrent_activation, cell_activation, activation)

    def run(way: str, states: Arrays, inputs: Array, weight: Array, peep: Array | None) -> Arrays:
        peep_i, peep_f, peep_o = np.zeros(3, np.float32) if peep is None else np.split(peep, 3)

        def cell(given: Array, h: Array, c: Array) -> Arrays:
            i, f, o, z = np.split(given + h @ weight.T, 4, -1)
            c = gate(f + peep_f * c) * c + gate(i + peep_i * c) * cell_act(z)
            if clip is not None:
                c = np.clip(c, -clip, clip)
            return gate(o + peep_o * c) * act(c), c

        return _scan(cell, inputs, states, way, output_sequence)

    inputs = linear(x, weight_ih, bias)
    if direction != "bidirectional":
        return run(direction, (initial_h, initial_c), inputs, weight_hh, peephole)
    if weight_ih_back is None or weight_hh_back is None:
        raise ValueError("it has no weights for the backward direction")
    ahead, back = zip(np.split(initial_h, 2, -1), np.split(initial_c, 2, -1), strict=True)
    forward = run("forward", ahead, inputs, weight_hh, peephole)
    inputs = linear(x, weight_ih_back, bias_back)
    outputs, *last = run("reverse", back, inputs, weight_hh_back, peephole_back)
    backward = (outputs[::-1], *last)
    return tuple(np.concatenate(pair, -1) for pair in zip(forward, backward, strict=True))


def _activations(*names: str) -> list[Callable[[Array], Array]]:
    return [_ACTIVATIONS[name.lower()] for name in names]


def _scan(
    cell: Callable[..., Arrays], inputs: Array, states: Arrays, direction: str, every_step: bool
) -> Arrays:
    """The outputs in the order computed, then the last states. The first state is the output."""
    outputs = []
    for given in inputs[::-1] if direction == "reverse" else inputs:
        states = cell(given, *states)
        outputs.append(states[0])
    return np.stack(outputs if every_step else outputs[-1:]), *states
