"""A token table that is also the head is stored once: an app reads its rows in the head's weights.

Those rows are in the head's basis, so the first chunk begins by turning them into the table's.
"""

import hashlib
import mmap
from typing import NamedTuple

import numpy as np

from bundle_spec import Draft
from bundle_spec.spec import Inside, Scales, weights_file
from coreml_model_kit.converter.compression.forms import (
    Factored,
    Matrix,
    Palettized,
    Quantized,
    to_fp16,
)
from coreml_model_kit.converter.graph.layers import linear
from coreml_model_kit.converter.graph.tensor import Tensor
from coreml_model_kit.converter.llm.architecture import Architecture
from coreml_model_kit.llm_names import HEAD, LM_HEAD, TIED_SCALES, TIED_TABLE, TOKENS
from mlprogram import Error
from mlprogram.internal import pack_bits
from mlprogram.types import Array


def is_tied(architecture: Architecture) -> bool:
    """By the values, since an adapter can part the two, and a checkpoint can hold one twice."""
    weights = architecture.weights
    count, width = weights.shapes[TOKENS]
    if width % 4:  # a row of 6-bit indices would end inside a byte
        return False
    tokens, head = (weights.rows(name, np.arange(count)) for name in (TOKENS, LM_HEAD))
    return all(
        np.abs(architecture.as_token_rows(theirs) - ours).max() <= 1e-5 * np.abs(ours).max()
        for ours, theirs in zip(tokens, head, strict=True)
    )


class TokenMap(NamedTuple):
    """From a stored row of the head, times its scale, to that row of the token table."""

    matrix: Array
    bias: Array | None

    @classmethod
    def of(cls, architecture: Architecture, head: Matrix) -> "TokenMap | None":
        """None if the rows are the table's as they are."""
        same = np.eye(head.shape[1], dtype=np.float32)
        basis, mean = (head.basis, head.mean) if isinstance(head, Factored) else (None, None)
        rows = architecture.as_token_rows(same if basis is None else basis.astype(np.float32))
        if mean is None:
            return None if np.array_equal(rows, same) else cls(to_fp16(rows.T, TOKENS), None)
        bias = architecture.as_token_rows(mean.astype(np.float32))[0]
        return cls(to_fp16(rows.T, TOKENS), to_fp16(bias, TOKENS))

    def __call__(self, rows: Tensor) -> Tensor:
        return linear(rows, self.matrix, self.bias)


def declare_table(draft: Draft, head: Matrix, slices: int, count: int) -> None:
    """Say where the first `count` rows are in the saved head, which holds them in `slices`."""
    core, scales = (head.core, head.scales) if isinstance(head, Factored) else (head, None)
    if isinstance(core, Palettized):
        stored, dtype = _packed(core), "float16"
    elif isinstance(core, Quantized):
        stored, dtype, scales = core.values, "int8", core.scales
    else:
        stored, dtype = core, "float16"
    path = draft.path(weights_file(draft.manifest["graphs"][HEAD]["formats"]["mlpackage"]))
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as weights:
        offsets = [weights.find(run.tobytes()) for run in np.split(stored, slices)]
    if min(offsets) < 0:
        raise Error(f"{path}: coremltools did not store the head's rows as they were given.")
    digest = hashlib.sha256(np.ascontiguousarray(stored[:count]).data).hexdigest()
    inside = Inside(graph=HEAD, offsets=offsets, rows=len(stored) // slices, sha256=digest)
    if isinstance(core, Palettized):
        inside["palette"] = core.palette.tolist()
    rule = None
    if scales is not None:
        draft.add_sidecar(TIED_SCALES, scales[:count])
        rule = Scales(path=TIED_SCALES, axis=0, divisor=1)
    draft.declare_sidecar(TIED_TABLE, dtype, (count, head.shape[1]), scales=rule)
    draft.manifest["sidecars"][TIED_TABLE]["inside"] = inside


def _packed(matrix: Palettized) -> Array:
    """uint8 [rows, bytes]: the indices as Core ML stores them. Packing takes a byte a bit."""
    blocks = np.array_split(matrix.indices, len(matrix.indices) // 4096 + 1)
    return np.concatenate([pack_bits(each, matrix.bits).reshape(len(each), -1) for each in blocks])
