"""Copies of earlier sequences' caches, so that a side request does not cost a chat its own."""

from collections.abc import Sequence
from typing import NamedTuple

from coreml_model_kit.runtime.llm.chain import Cached, Chain

WORTH_A_COPY = 16
"""In tokens. Fewer are computed again."""

_MOST = 4  # a chat, and the requests for its title, tags and follow-up questions


class Prefix(NamedTuple):
    ids: list[int]
    rows: Cached


class PrefixCache:
    """The most recently used, with at most `room` tokens in all."""

    def __init__(self, room: int) -> None:
        self._room, self._saved = room, list[Prefix]()

    def keep(self, ids: list[int], chain: Chain) -> None:
        """`chain` holds `ids`."""
        if any(prefix.ids[: len(ids)] == ids for prefix in self._saved):
            return
        others = [prefix for prefix in self._saved if prefix.ids != ids[: len(prefix.ids)]]
        self._saved = [Prefix(list(ids), chain.read_rows(len(ids))), *others][:_MOST]
        while sum(len(prefix.ids) for prefix in self._saved) > self._room:
            self._saved.pop()

    def find(self, ids: Sequence[int], at_least: int) -> Prefix | None:
        """The longest start of `ids` that is kept."""
        lengths = [shared_length(prefix.ids, ids) for prefix in self._saved]
        if (best := max(lengths, default=0)) < at_least:
            return None
        self._saved.insert(0, prefix := self._saved.pop(lengths.index(best)))
        return Prefix(prefix.ids[:best], prefix.rows)

    def clear(self) -> None:
        self._saved.clear()


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    length = min(len(first), len(second))
    if first[:length] == second[:length]:  # the usual case, without a Python loop
        return length
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), length)
