"""The routes by which a token can reach the cache. `verify` takes each, along one text.

A route gives the hidden states [hidden] at some of the text's positions.
"""

from collections.abc import Iterable

from coreml_model_kit.runtime.llm.chain import Chain
from coreml_model_kit.runtime.llm.decoder import Decoder, block_starts
from mlprogram.types import Array

Rows = dict[int, Array]


def by_steps(decoder: Decoder, ids: list[int], positions: Iterable[int]) -> Rows:
    """The decoder fills its cache up to each of `positions`, or rewinds to it, and takes a step."""
    return {p: decoder.hidden(ids[: p + 1]) for p in positions if 0 <= p < len(ids)}


def by_blocks(blocks: Chain, ids: list[int], positions: Iterable[int]) -> Rows:
    """From the prefill chunks alone."""
    rows = Rows()
    for start in block_starts(0, len(ids), blocks):
        block = ids[start : start + blocks.tokens]
        rows.update(enumerate(blocks.run(blocks.chunks, block, start), start))
    blocks.forget()
    return {p: rows[p] for p in positions}


def after_prefill(decoder: Decoder, ids: list[int], borders: Iterable[int], reach: int) -> Rows:
    """The whole text from an empty cache. Then, from another, `reach` steps around each border."""
    rows = by_steps(decoder, ids, [len(ids) - 1])
    decoder.reset()
    around = (p for border in sorted(set(borders)) for p in range(border - reach, border + reach))
    return rows | by_steps(decoder, ids, around)
