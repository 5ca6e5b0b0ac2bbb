"""Speculative decoding: one call gives the logits after a token, and after guesses at the next.

The caller asks for logits a token at a time, and draws from them as it always does. Where it draws
a token that was guessed, the logits are there already. So a guess can save a call, but it cannot
change what is drawn.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, cached_property

import numpy as np

from coreml_model_kit.llm_names import SUCCESSORS
from coreml_model_kit.runtime.llm.decoder import Decoder
from coreml_model_kit.runtime.llm.guesses import Guess, Guesser, Memory, likeliest
from mlprogram.types import Array

# The time of a call, in single steps, by its rows. These are fixed, and not timed as it runs, so
# that a command makes the same calls every time. docs/performance.md has the measurements.
_ROWS, _COSTS = (1, 4, 16, 64), (1, 2, 6.5, 26)
# Off a Mac, loading and planning a function takes about as long as reading this many weights.
_FIRST_CALL_BYTES = 16e9
_LEAST_SAVING = 0.1  # of a step, for each token; a smaller one is within the estimate's error
_LEAST_CHANCE = 0.2  # of a guess, where rows are not free


class Speculator:
    """Chooses each call's width and guesses, for all the replies of one decoder."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self._forgone = defaultdict[tuple[int, int], float](float)  # steps, by context and width

    @cached_property
    def memory(self) -> Memory:
        session = self.decoder.session
        has_seed = SUCCESSORS in session.manifest.get("sidecars", {})
        is_used = has_seed and self.decoder.are_rows_free
        return Memory(np.array(session.sidecar(SUCCESSORS)) if is_used else None)

    @cached_property
    def first_call(self) -> float:
        """What a function's first call takes off a Mac, in steps."""
        manifest = self.decoder.session.manifest
        graphs = (manifest["graphs"][stage.graph] for stage in self.decoder.steps.feeds)
        folders = tuple(f"{graph['formats'].get('mlpackage')}/" for graph in graphs)
        files = manifest["files"].items()
        step_bytes = sum(entry["size"] for path, entry in files if path.startswith(folders))
        return _FIRST_CALL_BYTES / (step_bytes or 1)

    @property
    def is_on(self) -> bool:
        return self.decoder.rows != 1 and max(self.decoder.widths) > 1

    def plan(
        self, guesser: Guesser, length: int, forced: Sequence[int], wanted: int
    ) -> tuple[int, list[Guess]]:
        """A width and its guesses, for a prepared sequence. `wanted` more tokens may follow."""
        decoder = self.decoder
        rooms = {width: decoder.room_for_guesses(width, length) for width in decoder.widths}
        rooms = {width: room for width, room in rooms.items() if room >= 0}
        if decoder.are_rows_free:
            width = max(rooms)
            return width, _main_line_first(guesser.propose(rooms[width], forced))
        # A token on a side branch must be sent again, which costs more rows than it saves.
        most = min(max(rooms.values()), wanted)
        guesses = guesser.propose(most, forced, least=_LEAST_CHANCE, branches=False)
        if not guesses:
            return min(rooms), []
        tokens = {w: 1 + sum(each.chance for each in guesses[:room]) for w, room in rooms.items()}
        narrowest, *others = sorted(rooms)
        pace = {width: _cost(width) / tokens[width] for width in rooms}
        ready = [narrowest]
        for width in others:
            saved = pace[ready[-1]] - pace[width]  # steps, for each token
            if saved > _LEAST_SAVING:
                if not self._is_worth_loading(width, saved):
                    break  # a wider one would be credited with this one's saving too
                ready.append(width)
        return ready[-1], guesses[: rooms[ready[-1]]]

    def _is_worth_loading(self, width: int, saved: float) -> bool:
        """Once doing without a function has cost twice what its first call will."""
        key = self.decoder.steps.context, width
        self._forgone[key] += saved
        return self.decoder.is_ready(width) or self._forgone[key] >= 2 * self.first_call


@cache
def _cost(width: int) -> float:
    return float(np.interp(width, _ROWS, _COSTS))


class Lookahead:
    """The logits of one reply. `calls` counts the calls that gave them."""

    def __init__(self, speculator: Speculator, prompt: Sequence[int]) -> None:
        self.calls = 0
        self._speculator, self._decoder, self._prompt = speculator, speculator.decoder, prompt
        self._children: dict[tuple[int, int], int] = {}  # by parent and token
        self._node, self._logits = 0, np.empty((0, 0))

    @cached_property
    def _guesser(self) -> Guesser:
        # A prediction comes true too seldom to pay for a row that is not free.
        only_copies = not self._decoder.are_rows_free
        return Guesser(self._speculator.memory, self._prompt, only_copies=only_copies)

    def logits(self, ids: Sequence[int], forced: Callable[[], Sequence[int]], wanted: int) -> Array:
        """[vocabulary], after `ids`: at first the prompt, and then one token more each time."""
        decoder = self._decoder
        if not self._speculator.is_on:
            self.calls += 1
            return decoder.logits(ids)
        if self.calls:
            self._guesser.append(ids[-1])
            decoder.computed_tokens += 1
        self._node = self._children.get((self._node, ids[-1]), 0)
        if not self._node:
            self._call(ids, forced(), wanted)
        return decoder.capped(self._logits[self._node])

    def _call(self, ids: Sequence[int], forced: Sequence[int], wanted: int) -> None:
        decoder, speculator = self._decoder, self._speculator
        most_left = max(decoder.widths) if decoder.are_rows_free else 1
        worth_a_load = 4 * speculator.first_call  # in tokens of the prompt
        decoder.prepare(ids, most_left, is_prompt=not self.calls, worth_a_load=worth_a_load)
        width, guesses = speculator.plan(self._guesser, len(ids), forced, wanted)
        tokens, parents = [each.token for each in guesses], [each.parent for each in guesses]
        _, self._logits = decoder.check(width, ids, tokens, parents)
        self._children = {(each.parent, each.token): n for n, each in enumerate(guesses, 1)}
        self.calls += 1
        if not decoder.are_rows_free:
            return
        # Even a wrong guess's row says what the model would write after those two tokens.
        nodes = [ids[-1], *tokens]
        befores = [ids[-2] if len(ids) > 1 else ids[-1], *(nodes[each] for each in parents)]
        for node in reversed(range(len(nodes))):
            speculator.memory.learn((befores[node], nodes[node]), likeliest(self._logits[node]))


def _main_line_first(guesses: list[Guess]) -> list[Guess]:
    """The likeliest path goes first, since only those rows stay in the cache if they are right."""
    line = [0]
    for node, guess in enumerate(guesses, 1):  # the best child of a node comes before its others
        if guess.parent == line[-1]:
            line.append(node)
    order = line + [node for node in range(1, len(guesses) + 1) if node not in line]
    return [
        guesses[node - 1]._replace(parent=order.index(guesses[node - 1].parent))
        for node in order[1:]
    ]
