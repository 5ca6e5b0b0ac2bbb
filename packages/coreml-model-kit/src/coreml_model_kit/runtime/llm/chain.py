"""The chunks that a token goes through, as the manifest's links join them."""

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import numpy as np

from bundle_spec import BundleError, Session
from bundle_spec.spec import Function, Tensor
from coreml_model_kit.llm_names import EMBEDDING, HEAD, HIDDEN
from coreml_model_kit.runtime.llm.inputs import Host
from mlprogram import State
from mlprogram.types import Array


class Stage(NamedTuple):
    graph: str
    function: str


Feed = tuple[Stage, str, Stage, str]
"""A stage and its output, then the stage and the input that it goes to."""
Cached = list[dict[str, Array]]
"""For each chunk with state, the start of each cache: [..., tokens, size]."""


class Chain:
    """Chunks that take `tokens` at a time into a cache of `context`, and perhaps a `head`.

    Any `lookups` embed the tokens before the chunks. Each chunk is loaded when it first has to run.
    `states` has one for each chunk with a cache, by its number. Chains that share their caches have
    the same dict.
    """

    def __init__(
        self, session: Session, host: Host, stages: list[Stage], feeds: list[Feed]
    ) -> None:
        self._session, self._host = session, host
        self.feeds = {
            stage: {
                name: (source, out)
                for source, out, to, name in feeds
                if to == stage and source in stages
            }
            for stage in stages
        }
        self.states: dict[int, State] = {}
        self.has_run = False  # since it was last unloaded
        graphs = session.manifest["graphs"]
        self.head = next((each for each in stages if graphs[each.graph]["role"] == HEAD), None)
        self.lookups = [each for each in stages if graphs[each.graph]["role"] == EMBEDDING]
        self.chunks = [each for each in stages if each != self.head and each not in self.lookups]
        self.stateful = [each for each in self.chunks if self.signature(each)["states"]]
        self._owners = self.stateful[:1] if host.has_one_state else self.stateful  # one a state
        graph, function = self.chunks[0]
        self.role = graphs[graph]["role"] if function == "main" else function.partition("_")[0]
        inputs = self.signature(self.chunks[0])["inputs"]
        *_, self.tokens, self.context = inputs[min(host.windows.keys() & inputs)]["shape"]

    def signature(self, stage: Stage) -> Function:
        return _signature(self._session, stage)

    @property
    def gives_every_row(self) -> bool:
        """A prefill may give only its last hidden state."""
        return (
            self.signature(self.chunks[-1])["outputs"][self._host.hidden_out]["shape"][1]
            == self.tokens
        )

    def is_on_disk(self, stages: Sequence[Stage]) -> bool:
        return all(self._session.has_graph(stage.graph) for stage in stages)

    def load(self) -> None:
        for stage in (*self.lookups, *self.stateful, *(self.feeds if self.head else ())):
            self._session.model(*stage)

    def unload(self) -> None:
        self.has_run = False
        for stage in self.chunks:
            self._session.release(*stage)

    def can_share_states(self, other: "Chain") -> bool:
        """Not across compute units: nobody has reported that to work on a device."""

        def declared(chain: Chain) -> list[object]:
            units = self._session.compute_units
            return [(chain.signature(each)["states"], units(*each)) for each in chain.stateful]

        return declared(self) == declared(other)

    def inputs(
        self, ids: Sequence[int], start: int, parents: Sequence[int] = ()
    ) -> dict[str, Array]:
        return self._host.inputs(self._session, ids, start, self.tokens, self.context, parents)

    def run(
        self, chunks: Sequence[Stage], ids: Sequence[int], start: int, parents: Sequence[int] = ()
    ) -> Array:
        """The hidden states [len(ids), hidden] after these chunks. See `Host.inputs`."""
        given, outputs = self.inputs(ids, start, parents), dict[Stage, dict[str, Array]]()
        for stage in (*self.lookups, *chunks):
            model = self._session.model(*stage)
            fed = {name: outputs[source][out] for name, (source, out) in self.feeds[stage].items()}
            inputs = {name: (given | fed)[name] for name in model.signature.inputs}
            state = self._state(stage) if stage in self.stateful else None
            outputs[stage] = model.predict(inputs, state)
        self.has_run = True
        return outputs[chunks[-1]][self._host.hidden_out][0, : len(ids)]

    def logits(self, hidden: Array) -> Array:
        """[at most `tokens`, hidden] -> [the same, vocabulary], as the head gives them."""
        assert self.head
        padded = np.zeros((1, self.tokens, hidden.shape[1]), hidden.dtype)
        padded[0, : len(hidden)] = hidden
        outputs = self._session.model(*self.head).predict({HIDDEN: padded})
        first, *others = (outputs[name] for name in self._host.logits)
        logits = np.concatenate([first, *others], -1) if others else first
        return logits.reshape(self.tokens, -1)[: len(hidden), : self._host.vocabulary]

    def take_states(self, other: "Chain") -> None:
        """Copy the caches of a chain that does not share them with this one."""
        for source, target in zip(other._owners, self._owners, strict=True):
            old, new = other._state(source), self._state(target)
            if other.context == self.context:
                self._session.hand_over(source.graph, old, target.graph, new)
                continue
            for name in other.signature(source)["states"]:
                new.write_state(name, self._fitted(old.read_state(name)))

    def read_rows(self, tokens: int) -> Cached:
        """A copy, in the fp16 that states are kept in."""
        return [
            {
                name: self._state(stage).read_state(name)[..., :tokens, :].astype(np.float16)
                for name in self.signature(stage)["states"]
            }
            for stage in self._owners
        ]

    def write_rows(self, rows: Cached) -> None:
        for stage, states in zip(self._owners, rows, strict=True):
            for name, values in states.items():
                self._state(stage).write_state(name, self._fitted(values))

    def forget(self) -> None:
        self.states.clear()

    def _fitted(self, rows: Array) -> Array:
        """[..., tokens, size] -> float32 [..., context, size], cut or padded."""
        fitted = np.zeros((*rows.shape[:-2], self.context, rows.shape[-1]), np.float32)
        fitted[..., : rows.shape[-2], :] = rows[..., : self.context, :]
        return fitted

    def _state(self, stage: Stage) -> State:
        number = 0 if self._host.has_one_state else self.stateful.index(stage)
        if number not in self.states:
            self.states[number] = self._session.model(*stage).make_state()
        return self.states[number]


def read_chains(session: Session, host: Host) -> list[Chain]:
    """One for each function that has state and is fed by no other chunk."""
    graphs = session.manifest["graphs"]

    def stage(end: Tensor) -> Stage:
        return Stage(end["graph"], end.get("function") or graphs[end["graph"]]["default_function"])

    try:
        feeds = [
            (stage(source), source["tensor"], stage(target), target["tensor"])
            for link in session.manifest.get("links", [])
            for source, target in [(link["source"], link["target"])]
            if target["tensor"] in _signature(session, stage(target))["inputs"]
        ]
        lookups = {Stage(g, "main") for g in graphs if graphs[g]["role"] == EMBEDDING}
        chains, fed = [], {target for source, _, target, _ in feeds if source not in lookups}
        for first in (Stage(g, f) for g, graph in graphs.items() for f in graph["functions"]):
            if _signature(session, first)["states"] and first not in fed:
                order, reached = TopologicalSorter({first: lookups}), [first]
                for each in reached:
                    for later in (target for source, _, target, _ in feeds if source == each):
                        order.add(later, each)
                        if later not in reached:
                            reached.append(later)
                chains.append(Chain(session, host, list(order.static_order()), feeds))
    except (LookupError, ValueError, CycleError) as error:
        raise BundleError(
            f"{session.path}: its links form no chain of chunks. Run `coreml-bundle validate`."
        ) from error
    return chains


def _signature(session: Session, stage: Stage) -> Function:
    return session.manifest["graphs"][stage.graph]["functions"][stage.function]
