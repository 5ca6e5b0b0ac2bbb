"""The graph from hidden states to logits.

It applies no cap. A cap keeps their order, and the Neural Engine's tanh is a table that could make
the best two equal.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from coreml_model_kit.converter.compression.forms import Factored, Matrix, Palettized, cut, to_fp16
from coreml_model_kit.converter.compression.gptq import Inputs
from coreml_model_kit.converter.compression.rotation import Rotation, in_blocks, inverse_for_weights
from coreml_model_kit.converter.compression.rounding import Levels, join_rows, quantize, to_integers
from coreml_model_kit.converter.graph import layers
from coreml_model_kit.converter.graph.builder import scope
from coreml_model_kit.converter.graph.package import Function, Input
from coreml_model_kit.converter.graph.state import State
from coreml_model_kit.converter.graph.tensor import Tensor, concat
from coreml_model_kit.llm_names import HIDDEN, LM_HEAD, LOGITS
from mlprogram.types import Array

_SAMPLED_ROWS = 4096  # that a palette is fitted to


def head_weight(
    rows: Iterable[Array], bits: int, hidden: Array | None = None, *, as_palette: bool = False
) -> Matrix:
    """From blocks of rows, so that the matrix is never whole in fp32.

    Without `hidden`, each row is simply rounded. With these samples [tokens, hidden] of the head's
    input, the mean row is taken out, the input changes basis, and rows are rounded by GPTQ. The
    graph adds the mean row's logit again, so the logits are right under a cap too.

    `as_palette` stores indices and row scales in the place of integers, always in that basis.
    """
    blocks = [to_fp16(block, LM_HEAD) for block in rows]
    if bits == 16:
        return np.concatenate(blocks)
    if hidden is None and not as_palette:
        return join_rows([quantize(block, bits) for block in blocks])
    total = np.sum([block.sum(0, np.float64, keepdims=True) for block in blocks], 0)
    mean = (total / sum(map(len, blocks))).astype(np.float16)
    basis = _even_basis(block.astype(np.float32) - mean for block in blocks)
    hessian = None if hidden is None else Inputs(hidden).hessian(basis)
    inverse = inverse_for_weights(basis)

    def moved(block: Array) -> Array:
        return in_blocks(block.astype(np.float32) - mean, inverse)

    if not as_palette:
        core = join_rows([to_integers(moved(block), bits, hessian) for block in blocks])
        return Factored(core, basis, mean=mean)
    step = max(sum(map(len, blocks)) // _SAMPLED_ROWS, 1)
    levels = Levels.fit(moved(np.concatenate([block[::step] for block in blocks])), bits)
    parts, scales = zip(*(levels.round(moved(block), hessian) for block in blocks), strict=True)
    indices = np.concatenate([part.indices for part in parts])
    return Factored(Palettized(indices, levels.palette), basis, np.concatenate(scales), mean)


def _even_basis(blocks: Iterable[Array]) -> Array:
    """fp16 [hidden, hidden], in which the rows vary alike in every direction.

    Then no few directions set the step of a row's grid for all of the others.
    """
    spread: Array = sum(block.T @ block for block in blocks)  # type: ignore[assignment]
    variances, directions = np.linalg.eigh(spread)
    stretch = (variances / (variances.mean() or 1)).clip(min=2.0**-6) ** 0.5
    # No stretch above 1: the new inputs are no longer than the old, and keep their fp16 headroom.
    return Rotation(len(spread))(directions * (stretch / stretch.max()) @ directions.T).T.astype(
        np.float16, order="C"
    )


def head_function(weight: Matrix, *, tokens: int = 1, slices: int = 1) -> Function:
    """[1, tokens, hidden] -> [1, tokens, vocabulary], or [1, tokens, slices, rows of each]."""
    multiply = _in_slices(weight, slices)

    def forward(inputs: Mapping[str, Tensor], _: Mapping[str, State]) -> dict[str, Tensor]:
        with scope("lm_head"):
            hidden = inputs[HIDDEN] if slices == 1 else inputs[HIDDEN].reshape(1, tokens, 1, -1)
            products = multiply(hidden)
            logits = products[0] if slices == 1 else concat(products, 2)
            mean = _mean_logit(weight, hidden)
            return {LOGITS: logits if mean is None else logits + mean}

    shape = (1, tokens, weight.shape[1])
    return Function(inputs={HIDDEN: Input("fp16", shape)}, forward=forward)


def split_head_function(weight: Matrix, names: Sequence[str], vocabulary: int) -> Function:
    """[1, 1, hidden] -> [1, 1, rows of each] under each name. Rows past `vocabulary` never win."""
    multiply = _in_slices(weight, len(names))
    is_filler = (np.arange(weight.shape[0]) >= vocabulary).reshape(len(names), -1)

    def forward(inputs: Mapping[str, Tensor], _: Mapping[str, State]) -> dict[str, Tensor]:
        with scope("lm_head"):
            products, mean = multiply(inputs[HIDDEN]), _mean_logit(weight, inputs[HIDDEN])
            products = [each if mean is None else each + mean for each in products]
            return {
                name: logits + fillers * layers.MASKED if fillers.any() else logits
                for name, logits, fillers in zip(names, products, is_filler, strict=True)
            }

    return Function(inputs={HIDDEN: Input("fp16", (1, 1, weight.shape[1]))}, forward=forward)


def _slices(weight: Matrix, slices: int) -> list[Matrix]:
    """Runs of rows, each one constant of the graph. They leave out the basis and the mean."""
    if isinstance(weight, Factored):
        weight = Factored(weight.core, scales=weight.scales)
    step = weight.shape[0] // slices
    return [cut(weight, slice(start, start + step)) for start in range(0, weight.shape[0], step)]


def _in_slices(weight: Matrix, slices: int) -> Callable[[Tensor], list[Tensor]]:
    basis = weight.basis if isinstance(weight, Factored) else None
    parts = _slices(weight, slices)

    def multiply(hidden: Tensor) -> list[Tensor]:
        x = hidden if basis is None else layers.linear(hidden, basis)
        return [layers.linear(x, part) for part in parts]

    return multiply


def _mean_logit(weight: Matrix, hidden: Tensor) -> Tensor | None:
    mean = weight.mean if isinstance(weight, Factored) else None
    return None if mean is None else layers.linear(hidden, mean)
