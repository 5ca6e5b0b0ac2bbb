"""Read, run and lint Core ML programs on any machine."""

from mlprogram.lazy import export_lazily

TYPE_CHECKING = False
if TYPE_CHECKING:
    from mlprogram.choices import ComputeUnits, Engine
    from mlprogram.costs import Cost, count_cost
    from mlprogram.engines import load
    from mlprogram.engines.base import Model, State
    from mlprogram.errors import Error, InputError, PackageError, UnsupportedError
    from mlprogram.findings import Finding
    from mlprogram.linting import Assessment, Waiver, assess, lint
    from mlprogram.placement import Placement, read_placement
    from mlprogram.reader.package import describe
    from mlprogram.reader.signature import Description, Feature, Signature
    from mlprogram.trace import Peak, Trace

__all__ = [
    "Assessment",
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
    "Placement",
    "Signature",
    "State",
    "Trace",
    "UnsupportedError",
    "Waiver",
    "assess",
    "count_cost",
    "describe",
    "lint",
    "load",
    "read_placement",
]

export_lazily(
    __name__,
    {
        ".choices": ["ComputeUnits", "Engine"],
        ".costs": ["Cost", "count_cost"],
        ".engines": ["load"],
        ".engines.base": ["Model", "State"],
        ".errors": ["Error", "InputError", "PackageError", "UnsupportedError"],
        ".findings": ["Finding"],
        ".linting": ["Assessment", "Waiver", "assess", "lint"],
        ".placement": ["Placement", "read_placement"],
        ".reader.package": ["describe"],
        ".reader.signature": ["Description", "Feature", "Signature"],
        ".trace": ["Peak", "Trace"],
    },
)
