"""The routes by which a token can reach the cache. `verify` takes each, along one text.

A route gives the hidden states [hidden] at some of the text's positions.
"""

from collections.abc import Iterable

import numpy as np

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


def plan_routes(decoder: Decoder, count: int) -> dict[str, list[int]]:
    """The positions to compare on each route, in the order in which they are reached.

    Position 0 is left out. Its huge values cancel in the last layers, which magnifies any rounding,
    and no reply is drawn from it. Every later position reads its keys and values.
    """
    *shorter, longest = decoder.contexts

    def around(*borders: int | None) -> list[int]:
        kept = sorted({border for border in borders if border and border < longest})
        reach = max(count // 2 // max(len(kept), 1), 2)
        return sorted({p for b in kept for p in range(max(b - reach, 1), min(b + reach, longest))})

    first, block = decoder.contexts[0], decoder.blocks.tokens if decoder.blocks else 0
    middle = min(first // 2, 3 * block or count)
    routes = {
        "steps": list(range(1, min(count + 1, longest))),
        "prefill, then steps": around(2 * block + block // 2, *decoder.host.windows.values())
        if block
        else [],
        "change of context": around(*shorter),
        "rewind": list(range(middle, min(middle + count, first))),
    }
    end = max(max(positions, default=0) for positions in routes.values())
    routes["prefill"] = sorted({*np.linspace(1, end, count).astype(int).tolist()}) if block else []
    return {subject: positions for subject, positions in routes.items() if positions}


def take_route(decoder: Decoder, route: str, ids: list[int], positions: list[int]) -> Rows:
    """One of those that `plan_routes` names."""
    if route == "prefill":
        blocks = Decoder(decoder.session, decoder.host, at_least=len(ids)).blocks
        assert blocks
        return by_blocks(blocks, ids, positions)
    if route == "steps":
        decoder.hidden(ids[:1])  # or a prefill would bring it
    if route == "rewind":  # past other tokens, whose keys must leave no trace
        decoder.cache(ids[: positions[0]] + ids[positions[-1] : positions[0] : -1])
    return by_steps(decoder, ids, positions)
