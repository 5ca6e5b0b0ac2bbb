"""Where this Mac would run a bundle's graphs, each on its own compute units."""

from dataclasses import dataclass

import mlprogram
from bundle_spec.checks.lint import single_model
from bundle_spec.errors import BundleError
from bundle_spec.session import ComputeUnitsChoice, Session
from mlprogram import ComputeUnits, Placement
from mlprogram.internal import require_macos
from mlprogram.types import StrPath

_WITH_NEURAL_ENGINE = ("all", "cpuAndNeuralEngine")


@dataclass(frozen=True, kw_only=True)
class PlacedFunction:
    graph: str
    function: str
    compute_units: ComputeUnits
    placement: Placement

    @property
    def may_use_neural_engine(self) -> bool:
        return self.compute_units in _WITH_NEURAL_ENGINE


def place(bundle: StrPath, *, compute_units: ComputeUnitsChoice = None) -> list[PlacedFunction]:
    """The compute plan of each function. A single model defaults to `cpuAndNeuralEngine`."""
    require_macos("Reading a compute plan")
    if model := single_model(bundle):
        models = {model.stem: (model, _units_for_one(compute_units))}
    else:
        session = Session(bundle, engine="coreml", compute_units=compute_units)
        graphs = filter(session.has_graph, session.manifest["graphs"])
        models = {name: (session.model_path(name), session.compute_units(name)) for name in graphs}
    if not models:
        raise BundleError(f"{bundle}: none of its graphs is here. Run `coreml-bundle validate`.")
    return [
        PlacedFunction(graph=graph, function=function, compute_units=units, placement=placement)
        for graph, (path, units) in models.items()
        for function, placement in mlprogram.read_placement(path, compute_units=units).items()
    ]


def _units_for_one(choice: ComputeUnitsChoice) -> ComputeUnits:
    if choice is None or isinstance(choice, str):
        return choice or "cpuAndNeuralEngine"
    if roles := sorted(set(choice) - {"*"}):
        raise mlprogram.InputError(
            f"compute units: a single model has no role {roles[0]!r}. Give the units alone."
        )
    return choice.get("*", "cpuAndNeuralEngine")
