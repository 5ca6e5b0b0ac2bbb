"""Logits after a sequence of ids, computing as little as the graphs allow."""

from collections.abc import Callable, Iterator, Sequence
from typing import get_args

import numpy as np

from bundle_spec import BundleError, Session
from coreml_model_kit.llm_names import Prefill
from coreml_model_kit.runtime.llm.chain import Chain, read_chains
from coreml_model_kit.runtime.llm.inputs import Host
from coreml_model_kit.runtime.llm.prefix_cache import WORTH_A_COPY, PrefixCache, shared_length
from mlprogram import InputError, NotFiniteError
from mlprogram.types import Array


class Decoder:
    """Keeps the cache for the prefix that a sequence shares with the last one.

    `steps` takes one token a call, and `blocks`, if this copy has its packages, takes many. A token
    whose logits are not wanted goes only through the chunks that have state.

    On a device a step's time follows the cache's length, so of a bundle's `contexts` it uses the
    shortest that holds the sequence. `at_least` rules out the shorter ones.
    """

    def __init__(
        self, session: Session, host: Host, prefill: Prefill = "auto", *, at_least: int = 0
    ) -> None:
        if prefill not in get_args(Prefill):
            raise InputError(f"Expected prefill auto, always or never; found {prefill!r}.")
        self.session, self.host = session, host
        chains = [each for each in read_chains(session, host) if each.context >= at_least]
        steps = {each.context: each for each in chains if each.tokens == 1 and each.head}
        blocks = {c.context: c for c in chains if c.tokens > 1 and c.is_on_disk(c.stateful)}
        if not steps:
            raise BundleError(f"{session.path}: no links lead to a head. Build it again.")
        if prefill == "always" and not blocks:
            raise BundleError(f"{session.path}: this copy has no prefill packages.")
        self.contexts, self.context = sorted(steps), max(steps)
        self._chains = {context: (steps[context], blocks.get(context)) for context in steps}
        self.steps, self.blocks = self._chains[self.contexts[0]]
        self.computed_tokens = 0
        self._cached: list[int] = []
        self._shortest_block = {"always": 1, "auto": host.min_prefill}.get(prefill)
        self._check_cancelled: Callable[[], None] = lambda: None
        self._prefixes: PrefixCache | None = None

    def share(self, check_cancelled: Callable[[], None]) -> None:
        """Get ready for many clients: load the steps, and from now on save the caches of earlier
        prompts.

        `check_cancelled` is called before each step and each block, and may raise to abandon the
        rest.
        """
        self.logits([0])
        self._cached.clear()
        self._check_cancelled, self._prefixes = check_cancelled, PrefixCache(2 * self.context)

    def logits(self, ids: Sequence[int]) -> Array:
        """[vocabulary], for the token after `ids`."""
        return self.head(self.hidden(ids))

    def hidden(self, ids: Sequence[int]) -> Array:
        """[hidden], after the final norm, for the last of `ids`."""
        self._cache(ids[:-1], len(ids))
        self._check_cancelled()
        hidden = self.steps.run(self.steps.chunks, ids[-1:], len(self._cached))
        self._note(ids[-1:])
        return hidden[0]

    def head(self, hidden: Array) -> Array:
        """[hidden] -> [vocabulary]."""
        return self._capped(self.steps.logits(hidden[None])[0])

    def all_logits(self, ids: Sequence[int]) -> Iterator[Array]:
        """Blocks [tokens, vocabulary] that cover every position. The cache ends up empty."""
        self._cache([], len(ids))
        blocks = self.blocks if self._shortest_block else None
        chain = blocks if blocks and blocks.is_on_disk(blocks.chunks) else self.steps
        head, done = chain if chain.head else self.steps, 0
        for start in block_starts(0, len(ids), chain):
            hidden = chain.run(chain.chunks, ids[start : start + chain.tokens], start)
            for row in range(done - start, len(hidden), head.tokens):
                yield self._capped(head.logits(hidden[row : row + head.tokens]))
            self.computed_tokens += start + len(hidden) - done
            done = start + len(hidden)

    def cache(self, ids: Sequence[int]) -> None:
        """Make the decode states hold exactly these tokens."""
        self._cache(ids, len(ids))

    def reset(self) -> None:
        """Forget what is cached."""
        self._cached.clear()
        if self._prefixes:
            self._prefixes.clear()
        for chain in filter(None, (self.steps, self.blocks)):
            chain.forget()

    def _cache(self, ids: Sequence[int], room: int) -> None:
        if room > self.context:
            raise InputError(
                f"Expected at most {self.context} tokens, this bundle's context; found {room}."
            )
        shared, saved = shared_length(self._cached, ids), None
        if self._prefixes and len(ids) - shared >= WORTH_A_COPY:
            saved = self._prefixes.find(ids, shared + WORTH_A_COPY)
        if self._prefixes and len(self._cached) - shared >= WORTH_A_COPY:
            self._prefixes.keep(self._cached, self.steps)
        # First, so that an interrupted call leaves nothing stale.
        del self._cached[0 if saved else shared :]
        self._use(next(context for context in self.contexts if context >= room))
        if saved:
            self.steps.write_rows(saved.rows)
            self._cached = saved.ids

        missing = len(ids) - len(self._cached)
        if self.blocks and self._shortest_block and missing >= self._shortest_block:
            tail = missing % self.blocks.tokens
            by_steps = tail if tail < self._shortest_block else 0
            self._prefill(self.blocks, ids[: len(ids) - by_steps])
        for id in ids[len(self._cached) :]:
            self._check_cancelled()
            self.steps.run(self.steps.stateful, [id], len(self._cached))
            self._note([id])

    def _use(self, context: int) -> None:
        if context != self.steps.context:
            (steps, blocks), cached, self._cached = self._chains[context], self._cached, []
            if self.blocks:
                self.blocks.move_states(steps, keep=False)
            self.steps.move_states(steps, keep=bool(cached))
            self.steps, self.blocks, self._cached = steps, blocks, cached

    def _prefill(self, blocks: Chain, ids: Sequence[int]) -> None:
        if done := len(self._cached):
            blocks.take_states(self.steps)
        for start in block_starts(done, len(ids), blocks):
            self._check_cancelled()
            blocks.run(blocks.stateful, ids[start : start + blocks.tokens], start)
        self.steps.take_states(blocks)
        self._note(ids[done:])

    def _note(self, ids: Sequence[int]) -> None:
        self._cached += ids
        self.computed_tokens += len(ids)

    def _capped(self, logits: Array) -> Array:
        if not np.isfinite(logits).all():
            self.reset()
            raise NotFiniteError("The model's logits are not finite. Try other --compute-units.")
        cap = self.host.logit_cap
        return cap * np.tanh(logits / cap) if cap else logits


def block_starts(first: int, end: int, blocks: Chain) -> list[int]:
    """Blocks that cover `first` to `end`. One that would pass the context starts earlier."""
    last = blocks.context - blocks.tokens
    return [min(start, last) for start in range(first, end, blocks.tokens)]
