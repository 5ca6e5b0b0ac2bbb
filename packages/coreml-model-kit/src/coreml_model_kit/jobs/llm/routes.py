"""The routes by which a token can reach the cache. `verify` takes each, along one text.

A route gives the hidden state and the logits at some of the text's positions.
"""

from collections.abc import Iterable

import numpy as np

from coreml_model_kit.runtime.llm.chain import Chain, read_chains
from coreml_model_kit.runtime.llm.decoder import Decoder, block_starts
from mlprogram.types import Array

Outputs = dict[int, tuple[Array, Array]]

_WHOLE_PROMPT = "whole prompt, then steps"


def _by_steps(decoder: Decoder, ids: list[int], positions: Iterable[int]) -> Outputs:
    """The decoder fills its cache up to each of `positions`, or rewinds to it, and takes a step."""
    hidden = {p: decoder.hidden(ids[: p + 1]) for p in positions if 0 <= p < len(ids)}
    return {p: (row, decoder.head(row)) for p, row in hidden.items()}


def _by_blocks(blocks: Chain, ids: list[int], positions: Iterable[int]) -> dict[int, Array]:
    """From the prefill chunks alone."""
    rows: dict[int, Array] = {}
    for start in block_starts(0, len(ids), blocks):
        block = ids[start : start + blocks.tokens]
        rows.update(enumerate(blocks.run(blocks.chunks, block, start), start))
    blocks.forget()
    return {p: rows[p] for p in positions}


def _by_guesses(decoder: Decoder, ids: list[int], positions: list[int]) -> Outputs:
    """Each wide function in turn gets a wrong guess first, and the text on a side branch."""
    wide = _wide_chains(decoder)
    rows = Outputs()
    for chain, part in zip(wide, np.array_split(positions, len(wide)), strict=True):
        own = Decoder(decoder.session, decoder.host, rows=chain.tokens, at_least=chain.context)
        for position in part.tolist():
            if position in rows:
                continue
            known, right = ids[: position + 1], ids[position + 1 : part[-1] + 1]
            own.prepare(known, 1, is_prompt=False)
            room = own.room_for_guesses(chain.tokens, len(known))
            right = right[: max(room - 1, 0)]
            wrong = [int(right[0] == 0)] if right else []
            parents = [0, 0, *range(2, len(right) + 1)] if right else []
            hidden, logits = own.check(chain.tokens, known, wrong + right, parents)
            for offset, node in enumerate([0, *range(2, len(right) + 2)]):
                rows[position + offset] = hidden[node], own.capped(logits[node])
        chain.unload()
    return rows


def _wide_chains(decoder: Decoder) -> list[Chain]:
    chains = read_chains(decoder.session, decoder.host)
    return [each for each in chains if each.role != "prefill" and each.tokens > 1]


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
    windows = [n * size for size in decoder.host.windows.values() if size for n in (1, 2)]
    routes = {
        "steps": list(range(1, min(count + 1, longest))),
        "prefill, then steps": around(block, 2 * block + block // 2, *windows) if block else [],
        "change of context": around(*shorter),
        "rewind": list(range(middle, min(middle + count, first))),
    }
    if decoder.host.prefills_whole_prompts:
        prompt = min(block + block // 2, first // 2)
        routes[_WHOLE_PROMPT] = list(range(prompt, min(prompt + count, first)))
    if wide := _wide_chains(decoder):
        routes["guesses"] = list(range(1, min(max(count, 3 * len(wide)) + 1, first)))
    if _prefill_gives_hidden_states(decoder):
        end = max(max(positions, default=0) for positions in routes.values())
        # First, so that its chunks can be unloaded before those of the steps are loaded.
        routes = {"prefill": sorted({*np.linspace(1, end, count).astype(int).tolist()})} | routes
    return {subject: positions for subject, positions in routes.items() if positions}


def _prefill_gives_hidden_states(decoder: Decoder) -> bool:
    """A bundle, or a copy of one, may have only the prefill chunks that write a cache."""
    blocks = decoder.blocks
    if blocks is None:
        return False
    is_whole = len(blocks.chunks) == len(decoder.steps.chunks) and blocks.is_on_disk(blocks.chunks)
    return is_whole and blocks.gives_every_row


def take_route(decoder: Decoder, route: str, ids: list[int], positions: list[int]) -> Outputs:
    """One of those that `plan_routes` names."""
    if route == "prefill":
        blocks = Decoder(decoder.session, decoder.host, at_least=len(ids)).blocks
        assert blocks
        rows = _by_blocks(blocks, ids, positions)
        for stage in set(blocks.chunks) - set(blocks.stateful):  # nothing runs them again
            decoder.session.release(*stage)
        return {p: (row, decoder.head(row)) for p, row in rows.items()}
    if route == "guesses":
        return _by_guesses(decoder, ids, positions)
    if route == "steps":
        decoder.hidden(ids[:1])  # so that position 0 comes by a step too, and not by a prefill
    if route == _WHOLE_PROMPT:
        decoder.reset()
        decoder.cache(ids[: positions[0] + 1])
    if route == "rewind":  # past other tokens, whose keys must leave no trace
        decoder.cache(ids[: positions[0]] + ids[positions[-1] : positions[0] : -1])
    return _by_steps(decoder, ids, positions)
