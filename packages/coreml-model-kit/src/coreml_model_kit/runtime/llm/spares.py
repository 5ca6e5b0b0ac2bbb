"""Copies of earlier sequences' caches, so that a side request does not cost a chat its own."""

from collections.abc import Sequence
from typing import NamedTuple

from coreml_model_kit.runtime.llm.chain import Chain, Rows

WORTH_A_COPY = 16
"""In tokens. Fewer are computed again."""

_MOST = 4  # a chat, and the requests for its title, tags and follow-up questions


class Spare(NamedTuple):
    ids: list[int]
    rows: Rows


class Spares:
    """The most recently used, with at most `room` tokens in all."""

    def __init__(self, room: int) -> None:
        self._room, self._spares = room, list[Spare]()

    def keep(self, ids: list[int], chain: Chain) -> None:
        """`chain` holds `ids`."""
        if any(spare.ids[: len(ids)] == ids for spare in self._spares):
            return
        others = [spare for spare in self._spares if spare.ids != ids[: len(spare.ids)]]
        self._spares = [Spare(list(ids), chain.read_rows(len(ids))), *others][:_MOST]
        while sum(len(spare.ids) for spare in self._spares) > self._room:
            self._spares.pop()

    def find(self, ids: Sequence[int], at_least: int) -> Spare | None:
        """The longest start of `ids` that is kept."""
        lengths = [shared_length(spare.ids, ids) for spare in self._spares]
        if (best := max(lengths, default=0)) < at_least:
            return None
        self._spares.insert(0, spare := self._spares.pop(lengths.index(best)))
        return Spare(spare.ids[:best], spare.rows)

    def clear(self) -> None:
        self._spares.clear()


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    length = min(len(first), len(second))
    if first[:length] == second[:length]:  # as at every step, where a loop would be felt
        return length
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), length)
