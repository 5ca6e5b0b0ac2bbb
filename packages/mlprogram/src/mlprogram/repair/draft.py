"""A package as it is being repaired, and the calls that it is tried on."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from mlprogram.analysis.dataflow import reading
from mlprogram.engines.base import Model, State
from mlprogram.engines.inputs import check_inputs
from mlprogram.engines.numpy.model import Excerpt
from mlprogram.engines.saved_inputs import prepare_call
from mlprogram.errors import InputError
from mlprogram.reader.mlpackage.package import Package
from mlprogram.reader.program import Function
from mlprogram.repair.editing import Change, Edit
from mlprogram.repair.folding import stored_keys
from mlprogram.repair.survey import LeanFp16Model, Survey, Surveyor
from mlprogram.trace import Trace

Values = Mapping[str, Any]


@dataclass(frozen=True)
class Call:
    function: str
    values: Values


class Draft:
    """`functions` has those that are called, as they now are. `on_call` is told of each call."""

    def __init__(
        self, package: Package, calls: Sequence[Call], on_call: Callable[[], None]
    ) -> None:
        self.package, self.calls, self._on_call = package, calls, on_call
        self.originals = {name: package.function(name) for name in package.description.functions}
        self.functions = {call.function: self.originals[call.function] for call in calls}
        self.changes: list[Change] = []
        self._surveys: dict[str, Survey] | None = None
        self._outputs: list[Values] = []

    @property
    def edits(self) -> dict[str, tuple[Function, Function]]:
        """Each function that has changed, as it was and as it is."""
        pairs = {name: (self.originals[name], each) for name, each in self.functions.items()}
        return {name: pair for name, pair in pairs.items() if pair[0] is not pair[1]}

    def apply(self, rewrite: Callable[[Edit], None]) -> bool:
        """Whether it changed anything."""
        edits = {name: Edit(each, self._shared(name)) for name, each in self.functions.items()}
        for name, edit in edits.items():
            with reading(self.package.path, name):
                rewrite(edit)
        for name, edit in edits.items():
            if edit.changes:
                self.functions[name], self._surveys = edit.finish(), None
                self.changes += edit.changes
        return any(edit.changes for edit in edits.values())

    def survey(self, function: str) -> Survey:
        if self._surveys is None:
            models = {name: Surveyor(self._excerpt(each)) for name, each in self.functions.items()}
            self._outputs = self.run(models.__getitem__)
            self._surveys = {name: model.survey for name, model in models.items()}
        return self._surveys[function]

    def fp32_outputs(self, functions: Mapping[str, Function] | None = None) -> list[Values]:
        if functions is not None:
            return self.run(lambda name: Surveyor(self._excerpt(functions[name])))
        self.survey(self.calls[0].function)
        return self._outputs

    def trace(self, functions: Mapping[str, Function]) -> tuple[Trace, list[Values]]:
        trace = Trace()
        return trace, self.run(
            lambda name: LeanFp16Model(self._excerpt(functions[name]), name, trace)
        )

    def run(self, load: Callable[[str], Model]) -> list[Values]:
        """Functions that declare their states alike share them."""
        load = cache(load)
        outputs: list[Values] = []
        states: dict[Hashable, State] = {}
        for call in self.calls:
            model = load(call.function)
            if (declared := frozenset(model.signature.states.items())) not in states:
                states[declared] = model.make_state()
            inputs = prepare_call(model.signature, call.values, states[declared])
            outputs.append(model.predict(inputs, states[declared]))
            self._on_call()
        return outputs

    def _excerpt(self, function: Function) -> Excerpt:
        return Excerpt(self.package.path, self.package.description, function)

    def _shared(self, function: str) -> frozenset[Hashable]:
        others = (each for name, each in self.originals.items() if name != function)
        return frozenset(key for each in others for key in stored_keys(each.body.walk()))


def assign_calls(package: Package, inputs: Iterable[Values], function: str | None) -> list[Call]:
    """Unless a `function` is named, each call goes to every function that takes it."""
    signatures = package.description.functions
    calls = []
    for values in inputs:
        takers, refusals = [], []
        for name in [function] if function else signatures:
            signature = signatures[name]
            where = f"{package.path}:{name}" if len(signatures) > 1 else str(package.path)
            try:
                check_inputs(signature.inputs, prepare_call(signature, values), where)
                takers.append(name)
            except InputError as error:
                refusals.append(str(error))
        if not takers:
            raise InputError(" ".join(refusals))
        calls += [Call(name, values) for name in takers]
    if not calls:
        raise InputError("inputs: expected at least one call, found none.")
    return calls
