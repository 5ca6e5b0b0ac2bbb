"""Logits after a sequence of ids, computing as little as the graphs allow."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bundle_spec import BundleError, Session
from gemma_ru_coreml.contract import (
    CHUNKS,
    HEAD,
    HIDDEN,
    LOGITS,
    Prefill,
    Role,
    graph_name,
    input_for,
)
from gemma_ru_coreml.runtime.inputs import Inputs
from mlprogram import Error, InputError, State
from mlprogram.types import Array


class Chain:
    """The chunks of one role, with their states. Each is loaded when it first has to run."""

    def __init__(self, session: Session, config: dict[str, Any], role: Role) -> None:
        self._session = session
        self._states: dict[str, State] = {}
        chunks = config[role]["chunks"]
        self.graphs = [graph_name(role, index) for index in range(len(chunks))]
        self.stateful = [g for g, chunk in zip(self.graphs, chunks, strict=True) if chunk["states"]]

    def run(self, graphs: Sequence[str], inputs: dict[str, Array]) -> Array:
        """The hidden states [T, hidden] after these chunks."""
        values = dict(inputs)
        for graph in graphs:
            model = self._session.model(graph)
            state = self._state(graph) if graph in self.stateful else None
            outputs = model.predict({name: values[name] for name in model.signature.inputs}, state)
            values |= {input_for(name): value for name, value in outputs.items()}
        return values[HIDDEN][0]

    def take_states(self, other: "Chain") -> None:
        for source, target in zip(other.stateful, self.stateful, strict=True):
            self._session.hand_over(source, other._state(source), target, self._state(target))

    def is_whole(self) -> bool:
        return len(self.graphs) == CHUNKS and all(map(self._session.has_graph, self.graphs))

    def forget(self) -> None:
        self._states.clear()

    def _state(self, graph: str) -> State:
        if graph not in self._states:
            self._states[graph] = self._session.model(graph).make_state()
        return self._states[graph]


class Decoder:
    """Keeps the cache for the prefix that a sequence shares with the last one.

    A token whose logits are not wanted goes only through the chunks that have state.
    """

    def __init__(self, session: Session, config: dict[str, Any], prefill: Prefill = "auto") -> None:
        self._session = session
        self._inputs = Inputs(session, config)
        self._steps, self._blocks = (
            Chain(session, config, "decode"),
            Chain(session, config, "prefill"),
        )
        self._cap = config["final_logit_softcapping"]
        self._block_length = config["prefill"]["length"]
        self._cached: list[int] = []
        self.context: int = config["context_length"]
        self.computed_tokens = 0

        self.can_prefill = all(map(session.has_graph, self._blocks.stateful))
        if prefill == "always" and not self.can_prefill:
            raise BundleError(f"{session.path}: this copy has no prefill packages.")
        if prefill == "never" or not self.can_prefill:
            self._shortest_block = self.context + 1
        else:
            self._shortest_block = 1 if prefill == "always" else config["prefill"]["min_tokens"]

    def logits(self, ids: Sequence[int]) -> Array:
        """[vocabulary], for the token after `ids`."""
        return self.head(self.hidden(ids))

    def hidden(self, ids: Sequence[int]) -> Array:
        """[hidden], after the final norm, for the last of `ids`."""
        self._check_length(ids)
        self.cache(ids[:-1])
        return self._step(ids[-1], self._steps.graphs)

    def head(self, hidden: Array) -> Array:
        logits = self._session.model(HEAD).predict({HIDDEN: hidden[None, None]})[LOGITS][0, 0]
        if not np.isfinite(logits).all():
            self.reset()
            raise Error("The model's logits are not finite. Try other --compute-units.")
        return self._cap * np.tanh(logits / self._cap) if self._cap else logits

    def cache(self, ids: Sequence[int]) -> None:
        """Make the decode states hold exactly these tokens."""
        self._check_length(ids)
        pairs = enumerate(zip(self._cached, ids, strict=False))
        differing = (position for position, (old, new) in pairs if old != new)
        # First, so that an interrupted call leaves nothing stale.
        del self._cached[next(differing, len(ids)) :]

        missing = len(ids) - len(self._cached)
        tail = missing % self._block_length
        end = len(ids) - (tail if tail < self._shortest_block else 0)
        if missing >= self._shortest_block and end > len(self._cached):
            self._prefill(ids[:end])
        for id in ids[len(self._cached) :]:
            self._step(id, self._steps.stateful)

    def reset(self) -> None:
        """Forget what is cached."""
        self._cached.clear()
        self._steps.forget()
        self._blocks.forget()

    def _step(self, id: int, graphs: Sequence[str]) -> Array:
        hidden = self._steps.run(graphs, self._inputs.for_block([id], len(self._cached), 1))
        self._cached.append(id)
        self.computed_tokens += 1
        return hidden[0]

    def _prefill(self, ids: Sequence[int]) -> None:
        length, done = self._block_length, len(self._cached)
        if done:
            self._blocks.take_states(self._steps)
        for start in block_starts(done, len(ids), length, self.context):
            inputs = self._inputs.for_block(ids[start : start + length], start, length)
            self._blocks.run(self._blocks.stateful, inputs)
        self._steps.take_states(self._blocks)
        self._cached = list(ids)
        self.computed_tokens += len(ids) - done

    def _check_length(self, ids: Sequence[int]) -> None:
        if len(ids) > self.context:
            raise InputError(
                f"Expected at most {self.context} tokens, this bundle's context; found {len(ids)}."
            )


def block_starts(first: int, end: int, length: int, context: int) -> list[int]:
    """Blocks that cover `first` to `end`. One that would pass the context starts earlier."""
    return [min(start, context - length) for start in range(first, end, length)]
