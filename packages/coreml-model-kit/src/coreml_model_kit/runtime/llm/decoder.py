"""Logits after a sequence of ids, computing as little as the graphs allow."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np

from bundle_spec import BundleError, Session
from coreml_model_kit.llm_names import Prefill, Rows
from coreml_model_kit.runtime.llm.chain import Chain, Stage, read_chains
from coreml_model_kit.runtime.llm.inputs import Host
from coreml_model_kit.runtime.llm.prefix_cache import WORTH_A_COPY, PrefixCache, shared_length
from coreml_model_kit.soft_cap import soft_cap
from mlprogram import InputError, NotFiniteError
from mlprogram.types import Array


@dataclass(frozen=True)
class _Context:
    """The chains for one length of cache. `widths` has those with a head, by their rows."""

    widths: dict[int, Chain]
    blocks: Chain | None

    @property
    def chains(self) -> list[Chain]:
        return [*self.widths.values(), *([self.blocks] if self.blocks else [])]


class Decoder:
    """Keeps the cache for the prefix that a sequence shares with the last one.

    A chain with a head gives logits for each of its rows: `steps` is the narrowest, and `rows` says
    which others to use. `blocks`, if this copy has its packages, reads a long prompt. A token whose
    logits are not wanted goes only through the chunks that have state.

    On a device a step's time follows the cache's length, so of a bundle's `contexts` it uses the
    shortest that holds the sequence. `at_least` rules out the shorter ones.
    """

    def __init__(
        self,
        session: Session,
        host: Host,
        prefill: Prefill = "auto",
        *,
        rows: Rows = 1,
        at_least: int = 0,
        share_states: bool = True,
    ) -> None:
        if prefill not in get_args(Prefill):
            raise InputError(f"Expected prefill auto, always or never; found {prefill!r}.")
        self.session, self.host, self.rows = session, host, rows
        chains = [each for each in read_chains(session, host) if each.context >= at_least]
        self._contexts = _group(chains, rows, share_states=share_states)
        if not self._contexts:
            raise BundleError(f"{session.path}: no links lead to a head. Build it again.")
        self.contexts, self.context = sorted(self._contexts), max(self._contexts)
        self._current = self._contexts[self.contexts[0]]
        if prefill == "always" and not self.blocks:
            raise BundleError(f"{session.path}: this copy has no prefill packages.")
        self.computed_tokens = 0
        self._is_preloaded = False
        self._cached: list[int] = []
        self._holder = self.steps  # the chain in whose states those tokens are
        self._prefill = prefill
        self._check_cancelled: Callable[[], None] = lambda: None
        self._prefixes: PrefixCache | None = None

    @property
    def widths(self) -> dict[int, Chain]:
        return self._current.widths

    @property
    def steps(self) -> Chain:
        return self.widths[min(self.widths)]

    @property
    def blocks(self) -> Chain | None:
        return self._current.blocks

    @property
    def are_rows_free(self) -> bool:
        """As on the Neural Engine, where a call takes as long for many rows as for one."""
        return self.rows != "auto" or self.session.runs_on_core_ml

    def is_ready(self, width: int) -> bool:
        """Whether a call of this width can begin without a load."""
        return self._is_preloaded or self.widths[width].has_run

    def share(self, check_cancelled: Callable[[], None]) -> None:
        """Get ready for many clients: load every function for good, and save earlier caches.

        `check_cancelled` is called before each call of a chain, and may raise to abandon the rest.
        """
        for context in self._contexts.values():
            for chain in context.chains:
                chain.load()
        self.logits([0])
        self._cached.clear()
        self._is_preloaded = True
        self._check_cancelled, self._prefixes = check_cancelled, PrefixCache(2 * self.context)

    def logits(self, ids: Sequence[int]) -> Array:
        """[vocabulary], for the token after `ids`."""
        return self.head(self.hidden(ids))

    def hidden(self, ids: Sequence[int]) -> Array:
        """[hidden], after the final norm, for the last of `ids`."""
        self._cache(ids[:-1], len(ids))
        self.computed_tokens += 1
        return self._run(self.steps, self.steps.chunks, ids)[-1]

    def head(self, hidden: Array) -> Array:
        """[hidden] -> [vocabulary]."""
        return self.capped(self.steps.logits(hidden[None])[0])

    def prepare(
        self, ids: Sequence[int], most_left: int, *, is_prompt: bool, worth_a_load: float = math.inf
    ) -> None:
        """Cache `ids` but for the last few: 1 to `most_left` of them.

        Where rows are not free, only more than `worth_a_load` new tokens load a wider function.
        """
        if is_prompt and self._prefill != "auto":
            most_left = 1
        self._cache(
            ids[:-1],
            len(ids),
            may_leave=most_left - 1,
            is_prompt=is_prompt,
            worth_a_load=worth_a_load,
        )
        self.computed_tokens += len(ids) - len(self._cached) if is_prompt else 0

    def check(
        self, width: int, ids: Sequence[int], guesses: Sequence[int], parents: Sequence[int]
    ) -> tuple[Array, Array]:
        """One call, after `prepare`, for the rest of `ids` and a tree of guesses that follow them.

        Node 0 is the last of `ids`, and node n is guess n - 1, which follows node `parents[n - 1]`.
        Returns each node's hidden state, and its logits before `capped`.
        """
        chain = self.widths[width]
        hidden = self._run(chain, chain.chunks, ids, guesses, parents)[-1 - len(guesses) :]
        return hidden, chain.logits(hidden)

    def room_for_guesses(self, width: int, length: int) -> int:
        """In a call of `width` rows after `prepare` of `length` ids. It may be negative."""
        return width - (length - self._start(self.widths[width]))

    def capped(self, logits: Array) -> Array:
        """From the head's logits to the model's."""
        if not np.isfinite(logits).all():
            self.reset()
            raise NotFiniteError("The model's logits are not finite. Try other --compute-units.")
        return soft_cap(logits, self.host.logit_cap)

    def all_logits(self, ids: Sequence[int]) -> Iterator[Array]:
        """Blocks [tokens, vocabulary] that cover every position. The cache ends up empty."""
        self._cache([], len(ids))
        blocks = self.blocks if self._prefill != "never" else None
        is_whole = blocks and blocks.is_on_disk(blocks.chunks) and blocks.gives_every_row
        chain = blocks if blocks and is_whole else self.steps
        head, done = chain if chain.head else self.steps, 0
        for start in block_starts(0, len(ids), chain):
            hidden = chain.run(chain.chunks, ids[start : start + chain.tokens], start)
            for row in range(done - start, len(hidden), head.tokens):
                yield self.capped(head.logits(hidden[row : row + head.tokens]))
            self.computed_tokens += start + len(hidden) - done
            done = start + len(hidden)

    def cache(self, ids: Sequence[int]) -> None:
        """Make the states of `steps` hold exactly these tokens."""
        self._cache(ids, len(ids))
        self._enter(self.steps)

    def reset(self) -> None:
        """Forget what is cached."""
        self._cached.clear()
        if self._prefixes:
            self._prefixes.clear()
        for chain in self._current.chains:
            chain.forget()

    def _cache(
        self,
        ids: Sequence[int],
        room: int,
        *,
        may_leave: int = 0,
        is_prompt: bool = True,
        worth_a_load: float = math.inf,
    ) -> None:
        self._rewind(ids, room)
        before, missing = len(self._cached), len(ids) - len(self._cached)
        shortest = self._shortest_block()
        if self.blocks and shortest and missing >= shortest and missing > may_leave:
            tail = missing % self.blocks.tokens
            self._fill(self.blocks, ids[: len(ids) - tail] if tail < shortest else ids)
        while (missing := len(ids) - len(self._cached)) > may_leave:
            chain = self._narrowest_for(missing, worth_a_load)
            self._run(chain, chain.stateful, ids[: len(self._cached) + chain.tokens])
        self.computed_tokens += len(self._cached) - before if is_prompt else 0

    def _shortest_block(self) -> int | None:
        """The fewest tokens that are worth a prefill call."""
        if self._prefill != "auto":
            return 1 if self._prefill == "always" else None
        widest = max(self.widths)
        if self.blocks and widest > 1 and not self.are_rows_free and self.is_ready(widest):
            # A CPU pays for the padding too, and wide calls have less of it.
            return max(self.host.min_prefill, self.blocks.tokens - widest + 1)
        return self.host.min_prefill

    def _narrowest_for(self, tokens: int, worth_a_load: float) -> Chain:
        if self._prefill == "never":
            return self.steps
        is_worth_a_load = self.are_rows_free or tokens > worth_a_load
        usable = [
            width
            for width, chain in self.widths.items()
            if chain is self.steps or is_worth_a_load or self.is_ready(width)
        ]
        return self.widths[next((width for width in usable if width >= tokens), usable[-1])]

    def _rewind(self, ids: Sequence[int], room: int) -> None:
        """Keep the longest start of `ids` that is known, in a context that has `room`."""
        if room > self.context:
            raise InputError(
                f"Expected at most {self.context} tokens, this bundle's context; found {room}."
            )
        shared, saved = shared_length(self._cached, ids), None
        if self._prefixes and len(ids) - shared >= WORTH_A_COPY:
            saved = self._prefixes.find(ids, shared + WORTH_A_COPY)
        if self._prefixes and len(self._cached) - shared >= WORTH_A_COPY:
            self._prefixes.keep(self._cached, self._holder)
        # First, so that an interrupted call leaves nothing stale.
        del self._cached[0 if saved else shared :]
        self._use(self._contexts[next(each for each in self.contexts if each >= room)])
        if saved:
            self._holder.write_rows(saved.rows)
            self._cached = saved.ids

    def _use(self, context: _Context) -> None:
        if context is (old := self._current):
            return
        if not self._is_preloaded:
            for chain in old.chains:
                chain.unload()
        self._enter(context.widths[min(context.widths)])
        self._current = context
        for chain in old.chains:
            chain.forget()

    def _enter(self, chain: Chain) -> None:
        if self._cached and chain.states is not self._holder.states:
            chain.take_states(self._holder)
        self._holder = chain

    def _fill(self, chain: Chain, ids: Sequence[int]) -> None:
        while len(self._cached) < len(ids):
            self._run(chain, chain.stateful, ids[: len(self._cached) + chain.tokens])

    def _start(self, chain: Chain) -> int:
        """A call that would pass the end of the context starts earlier, and repeats tokens."""
        return min(len(self._cached), chain.context - chain.tokens)

    def _run(
        self,
        chain: Chain,
        chunks: Sequence[Stage],
        ids: Sequence[int],
        guesses: Sequence[int] = (),
        parents: Sequence[int] = (),
    ) -> Array:
        """Hidden states for the rows of one call, which ends with `ids` and then the guesses."""
        self._check_cancelled()
        self._enter(chain)
        start = self._start(chain)
        del self._cached[start:]
        known = len(ids) - start
        tree = [*range(-1, known - 1), *(known - 1 + each for each in parents)]
        hidden = chain.run(chunks, [*ids[start:], *guesses], start, tree)
        # Guesses that each follow the one before lie at their own positions, so count as cached.
        in_line = shared_length(list(parents), list(range(len(parents))))
        self._cached += [*ids[start:], *guesses[:in_line]]
        return hidden


def _group(chains: list[Chain], rows: Rows, *, share_states: bool) -> dict[int, _Context]:
    contexts = {}
    for length in {each.context for each in chains}:
        own = [each for each in chains if each.context == length]
        headed = [each for each in own if each.role != "prefill" and each.head]
        if not headed:
            continue
        # A copy of one variant lacks some. If it lacks all, the first load names the missing file.
        present = [each for each in headed if each.is_on_disk(list(each.feeds))] or headed
        widths = {each.tokens: each for each in sorted(present, key=lambda each: each.tokens)}
        steps = widths[min(widths)]
        if rows != "auto":
            if rows not in (1, *widths):
                known = ", ".join(map(str, sorted({1, *widths})))
                raise InputError(
                    f"--rows: expected auto or one of this bundle's {known}; found {rows}."
                )
            widths = {n: each for n, each in widths.items() if n == rows or each is steps}
        blocks = next((c for c in own if c.role == "prefill" and c.is_on_disk(c.stateful)), None)
        contexts[length] = _Context(widths, blocks)
        for chain in contexts[length].chains if share_states else ():
            # Prefill packages of their own are for devices and apps that want the copy.
            is_apart = chain is blocks and chain.chunks[0].graph != steps.chunks[0].graph
            if not is_apart and chain.can_share_states(steps):
                chain.states = steps.states
    return contexts


def block_starts(first: int, end: int, blocks: Chain) -> list[int]:
    """Blocks that cover `first` to `end`. One that would pass the context starts earlier."""
    last = blocks.context - blocks.tokens
    return [min(start, last) for start in range(first, end, blocks.tokens)]
