"""A chunk: some of an architecture's layers, as the function of a package.

A cache spans the whole context, and any window is in the mask. A ring would be smaller, but a block
of tokens would evict keys that its own first rows need, and nothing could be rewound.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache

from coreml_model_kit.converter.compression.forms import Factored, Matrix, cut, to_fp16
from coreml_model_kit.converter.graph.builder import scope
from coreml_model_kit.converter.graph.layers import linear, mix
from coreml_model_kit.converter.graph.package import Function, Input
from coreml_model_kit.converter.graph.state import State
from coreml_model_kit.converter.graph.tensor import Tensor
from coreml_model_kit.converter.llm.architecture import ALL, Architecture, Call
from coreml_model_kit.converter.llm.tied import TokenMap
from coreml_model_kit.llm_names import HIDDEN, HIDDEN_OUT, MAX_AXIS, POSITION, TOKEN_EMBEDDING
from mlprogram.types import Array

_STATE_WIDTH_STEP = 32

_log = logging.getLogger(__name__)


class Chunk:
    """It fetches each matrix once, so that its functions share the stored bytes."""

    def __init__(
        self,
        architecture: Architecture,
        layers: range,
        matrix: Callable[[str], Matrix],
        token_map: TokenMap | None = None,
    ) -> None:
        self._token_map = token_map
        self._architecture, self._layers, self._matrix = architecture, layers, cache(matrix)

    def function(self, tokens: int, context: int) -> Function:
        shapes = self._architecture.inputs(self._layers, tokens, context)
        inputs = {name: Input("fp16", shape) for name, shape in shapes.items()}
        if states := self._architecture.states(self._layers, context):
            inputs[POSITION] = Input("int32", (1,))
        return Function(inputs=inputs, states=states, forward=self._forward)

    def _forward(
        self, inputs: Mapping[str, Tensor], states: Mapping[str, State]
    ) -> dict[str, Tensor]:
        """Whatever the blocks add to the call's values is an output, for later chunks."""
        architecture, call = self._architecture, _GraphCall(inputs, states, self._matrix)
        if self._layers.start == 0:
            if self._token_map:
                with scope("token_map"):
                    call.values[TOKEN_EMBEDDING] = self._token_map(inputs[TOKEN_EMBEDDING])
            architecture.embed(call)
        if states:
            call.rows = slice(inputs[POSITION], inputs[POSITION] + call.values[HIDDEN].shape[1])
        for block in architecture.blocks:
            if block.layer in self._layers:
                with scope(_short(block.name)):
                    block.run(call)
        if architecture.blocks[-1].layer in self._layers:
            with scope("norm"):
                call.values[HIDDEN] = architecture.finish(call)
        hidden = call.values.pop(HIDDEN)
        return {HIDDEN_OUT: hidden} | {n: x for n, x in call.values.items() if n not in inputs}


def _short(block: str) -> str:
    """`l3_attn` for `layers.3.self_attn`: names are a third of a program, in every function."""
    return block.replace("layers.", "l").replace("self_attn", "attn")


class _GraphCall(Call):
    rows: slice  # of the caches, for this call's tokens

    def __init__(
        self,
        inputs: Mapping[str, Tensor],
        states: Mapping[str, State],
        matrix: Callable[[str], Matrix],
    ) -> None:
        self.values, self._states, self._matrix = dict(inputs), states, matrix
        self._stored = Counter[str]()
        self._rotated: dict[tuple[Tensor, int], Tensor] = {}

    def linear(
        self,
        name: str,
        x: Tensor,
        bias: Array | None = None,
        rows: slice = ALL,
        columns: slice = ALL,
    ) -> Tensor:
        matrix = cut(self._matrix(name), rows, columns)
        if isinstance(matrix, Factored) and matrix.basis is not None:
            # Matrices with one input share its rotation, which its size decides.
            if (key := (x, len(matrix.basis))) not in self._rotated:
                self._rotated[key] = mix(x, matrix.basis)
            x, matrix = self._rotated[key], replace(matrix, basis=None)
        return linear(x, matrix, bias)

    def store(self, state: str, *new: Tensor) -> list[Tensor]:
        """A state's slots are in the order of the layers."""
        held, first = self._states[state], self._stored[state]
        self._stored[state] += len(new)
        return [held.store(slot, self.rows, each) for slot, each in enumerate(new, first)]

    def vector(self, name: str, values: Array) -> Array:
        return to_fp16(values, name)

    def parts(self, width: int) -> list[slice]:
        step = part_width(width)
        return [slice(start, start + step) for start in range(0, width, step)]


def part_width(width: int) -> int:
    """Of the fewest even parts that the Neural Engine can sum over."""
    return math.ceil(width / math.ceil(width / MAX_AXIS))


def check_head_size(size: int) -> None:
    if size % _STATE_WIDTH_STEP:  # https://github.com/apple/coremltools/issues/2631
        _log.warning(
            "A state will be %d wide. The Neural Engine needs a multiple of %d.",
            size,
            _STATE_WIDTH_STEP,
        )
