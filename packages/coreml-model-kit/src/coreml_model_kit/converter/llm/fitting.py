"""Rounds one block's matrices, each on the inputs that it gets from some texts."""

from collections.abc import Callable

import numpy as np

from coreml_model_kit.converter.compression.forms import Matrix, to_dense
from coreml_model_kit.converter.compression.gptq import Inputs
from coreml_model_kit.converter.llm.architecture import Block
from coreml_model_kit.converter.llm.forward import Forward, Stream, product
from coreml_model_kit.llm_names import HIDDEN
from mlprogram.types import Array

Round = Callable[[str, Array, Inputs, Array | None], Matrix]
"""From a matrix's name, its values, its inputs and any shortfall, as `compress` takes them."""

_LEAST_SIZE = 1 / 8  # of the median token's stream; a smaller one counts as if it were this large


def round_alone(forward: Forward, block: Block, stream: Stream, round: Round) -> Stream:
    """As if every other matrix were exact. Returns the exact stream after the block."""
    last: tuple[Array, Inputs] | None = None  # matrices with one input share its statistics

    def multiply(name: str, x: Array) -> Array:
        nonlocal last
        if last is None or last[0] is not x:
            last = x, Inputs(x)
        weight = forward.architecture.matrix(name)
        round(name, weight, last[1], None)
        return product(x, weight)

    return forward.run(block, stream, multiply)


def round_in_turn(
    forward: Forward, block: Block, exact: Stream, rounded: Stream, round: Round
) -> tuple[Stream, Stream]:
    """Each matrix is fitted to give the original's outputs from the rounded model's inputs, as in
    Qronos (Zhang et al., 2025). Returns both streams after the block.

    The block's writer is fitted to the original's stream, so it also undoes earlier blocks' errors.
    """
    weights, originals, writer = dict[str, Array](), dict[str, Array](), block.writer

    def multiply_exactly(name: str, x: Array) -> Array:
        weights[name] = forward.architecture.matrix(name)
        if name != writer:
            originals[name] = x
        return product(x, weights[name])

    exact = forward.run(block, exact, multiply_exactly)
    last: tuple[Array, Inputs, Array] | None = None

    def multiply(name: str, x: Array) -> Array:
        nonlocal last
        weight = weights.pop(name)
        if name == writer:
            # An error counts by its share of the stream, since a norm comes before every use.
            sizes = np.linalg.norm(exact[HIDDEN], axis=-1, keepdims=True)
            usual = np.median(sizes) or 1
            shares = usual / sizes.clip(min=usual * _LEAST_SIZE)
            inputs = Inputs(x * shares)
            missing = (exact[HIDDEN] - rounded[HIDDEN] - product(x, weight)) * shares
            shortfall = missing.reshape(-1, len(weight)).T @ inputs.samples
        else:
            original = originals.pop(name)
            if last is None or last[0] is not x:
                inputs = Inputs(x)
                last = x, inputs, (original - x).reshape(inputs.samples.shape).T @ inputs.samples
            inputs, shortfall = last[1], weight @ last[2]
        return product(x, to_dense(round(name, weight, inputs, shortfall)))

    return exact, forward.run(block, rounded, multiply)
