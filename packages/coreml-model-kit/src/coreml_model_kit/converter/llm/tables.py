"""The tables that an app looks up on the CPU: a lookup in a graph would leave the Neural Engine."""

from collections.abc import Iterable

import numpy as np

from bundle_spec import Draft
from bundle_spec.spec import Scales
from coreml_model_kit.converter.compression.forms import Weight, to_fp16
from coreml_model_kit.converter.compression.rounding import join_rows, quantize
from coreml_model_kit.llm_names import Attention, rope_path
from mlprogram.types import Array


def write_table(
    draft: Draft, rows: Iterable[Array], values: str, scales: str | None = None
) -> None:
    """Blocks of rows go to the file `values`: int8 if there is a file for `scales`, else fp16."""
    count, row_scales = 0, []
    with draft.path(values).open("wb") as file:
        for block in rows:
            stored, count = to_fp16(block, values), count + len(block)
            if scales:
                quantized = quantize(block)
                stored = quantized.values
                row_scales.append(quantized.scales)
            file.write(stored.tobytes())
    rule = Scales(path=scales, axis=0, divisor=1) if scales else None
    draft.declare_sidecar(values, stored.dtype, (count, stored.shape[1]), scales=rule)
    if scales:
        draft.add_sidecar(scales, np.concatenate(row_scales))


def table_weight(rows: Iterable[Array], name: str, bits: int) -> Weight:
    """The same table, in 8 or 16 bits, for a runtime that wants it in a graph."""
    if bits == 16:
        return np.concatenate([to_fp16(block, name) for block in rows])
    return join_rows([quantize(block) for block in rows])


def write_rope(draft: Draft, kind: Attention, tables: tuple[Array, Array]) -> None:
    for tensor, table in zip(kind.rotation, tables, strict=True):
        draft.add_sidecar(rope_path(tensor), table.astype(np.float16))
