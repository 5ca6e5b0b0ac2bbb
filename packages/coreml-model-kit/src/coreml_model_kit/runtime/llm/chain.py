"""The chunks that a token goes through, as the manifest's links join them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import numpy as np

from bundle_spec import BundleError, Session
from bundle_spec.spec import Function, Tensor
from coreml_model_kit.llm_names import HEAD, HIDDEN, HIDDEN_OUT, LOGITS
from coreml_model_kit.runtime.llm.inputs import Host
from mlprogram import Model, State
from mlprogram.types import Array


class Stage(NamedTuple):
    graph: str
    function: str


Feeds = Mapping[Stage, Mapping[str, tuple[Stage, str]]]
"""For each stage, the inputs that are another stage's outputs."""


class Chain:
    """Chunks that take `tokens` at a time into a cache of `context`, and perhaps a `head`.

    It holds their states. Each chunk is loaded when it first has to run.
    """

    def __init__(self, session: Session, host: Host, stages: list[Stage], feeds: Feeds) -> None:
        self._session, self._host, self.feeds = session, host, feeds
        self._states: dict[Stage, tuple[Model, State]] = {}
        graphs = session.manifest["graphs"]
        self.head = next((each for each in stages if graphs[each.graph]["role"] == HEAD), None)
        self.chunks = [each for each in stages if each != self.head]
        self.stateful = [each for each in self.chunks if self.signature(each)["states"]]
        inputs = self.signature(self.chunks[0])["inputs"]
        *_, self.tokens, self.context = inputs[min(host.windows.keys() & inputs)]["shape"]

    def signature(self, stage: Stage) -> Function:
        return _signature(self._session, stage)

    def is_on_disk(self, stages: Sequence[Stage]) -> bool:
        return all(self._session.has_graph(stage.graph) for stage in stages)

    def inputs(self, ids: Sequence[int], start: int) -> dict[str, Array]:
        return self._host.inputs(self._session, ids, start, self.tokens, self.context)

    def run(self, chunks: Sequence[Stage], ids: Sequence[int], start: int) -> Array:
        """The hidden states [len(ids), hidden] after these chunks, for `ids` at `start`."""
        given, outputs = self.inputs(ids, start), dict[Stage, dict[str, Array]]()
        for stage in chunks:
            is_stateful = stage in self.stateful
            model, state = self._held(stage) if is_stateful else (self._session.model(*stage), None)
            fed = {name: outputs[source][out] for name, (source, out) in self.feeds[stage].items()}
            inputs = {name: (given | fed)[name] for name in model.signature.inputs}
            outputs[stage] = model.predict(inputs, state)
        return outputs[chunks[-1]][HIDDEN_OUT][0, : len(ids)]

    def logits(self, hidden: Array) -> Array:
        """[at most `tokens`, hidden] -> [the same, vocabulary], as the head gives them."""
        assert self.head
        padded = np.pad(hidden, ((0, self.tokens - len(hidden)), (0, 0)))
        logits = self._session.model(*self.head).predict({HIDDEN: padded[None]})[LOGITS]
        return logits.reshape(self.tokens, -1)[: len(hidden), : self._host.vocabulary]

    def take_states(self, other: "Chain") -> None:
        for source, target in zip(other.stateful, self.stateful, strict=True):
            (_, old), (_, new) = other._held(source), self._held(target)
            self._session.hand_over(source.graph, old, target.graph, new)

    def forget(self) -> None:
        self._states.clear()

    def _held(self, stage: Stage) -> tuple[Model, State]:
        """A state works only with the model that made it, which the session may have dropped."""
        if stage not in self._states:
            model = self._session.model(*stage)
            self._states[stage] = model, model.make_state()
        return self._states[stage]


def read_chains(session: Session, host: Host) -> list[Chain]:
    """One for each function that has state and is fed by the host alone."""
    graphs = session.manifest["graphs"]

    def stage(end: Tensor) -> Stage:
        return Stage(end["graph"], end.get("function") or graphs[end["graph"]]["default_function"])

    feeds: dict[Stage, dict[str, tuple[Stage, str]]] = defaultdict(dict)
    after: dict[Stage, set[Stage]] = defaultdict(set)
    try:
        for link in session.manifest.get("links", []):
            source, target, name = stage(link["source"]), stage(link["target"]), link["target"]
            if name["tensor"] in _signature(session, target)["inputs"]:
                feeds[target][name["tensor"]] = source, link["source"]["tensor"]
                after[source].add(target)
        chains = []
        for first in (Stage(g, f) for g, graph in graphs.items() for f in graph["functions"]):
            if _signature(session, first)["states"] and not feeds[first]:
                order, todo = TopologicalSorter({first: ()}), [first]
                for each in todo:
                    todo += sorted(after[each].difference(todo))
                    for later in after[each]:
                        order.add(later, each)
                chains.append(Chain(session, host, list(order.static_order()), feeds))
    except (LookupError, ValueError, CycleError) as error:
        raise BundleError(
            f"{session.path}: its links form no chain of chunks. Run `coreml-bundle validate`."
        ) from error
    return chains


def _signature(session: Session, stage: Stage) -> Function:
    return session.manifest["graphs"][stage.graph]["functions"][stage.function]
