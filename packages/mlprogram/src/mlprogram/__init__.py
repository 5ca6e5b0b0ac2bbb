"""Read, run and lint Core ML programs on any machine."""

from mlprogram.costs import Cost, count_cost
from mlprogram.engines import Engine, load
from mlprogram.engines.base import ComputeUnits, Model, State
from mlprogram.errors import Error, InputError, PackageError, UnsupportedError
from mlprogram.findings import Finding
from mlprogram.reader.package import describe
from mlprogram.reader.signature import Description, Feature, Signature
from mlprogram.trace import Peak, Trace

__all__ = [
    "ComputeUnits",
    "Cost",
    "Description",
    "Engine",
    "Error",
    "Feature",
    "Finding",
    "InputError",
    "Model",
    "PackageError",
    "Peak",
    "Signature",
    "State",
    "Trace",
    "UnsupportedError",
    "count_cost",
    "describe",
    "load",
]
