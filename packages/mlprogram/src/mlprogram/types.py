"""The aliases that every layer uses. A command line reads them before it has imported NumPy."""

import os
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    import numpy as np

    Array = np.ndarray[Any, Any]
else:
    Array = Any

Shape = tuple[int, ...]
StrPath = str | os.PathLike[str]


class CoremltoolsModel(Protocol):
    """An `MLModel` or a `CompiledMLModel`."""

    function_name: str | None


ModelSource = StrPath | CoremltoolsModel

Engine = Literal["auto", "coreml", "numpy", "numpy-fp16", "native"]
Chip = Literal["M1", "M2", "M3", "M4", "M5", "M6", "A13", "A14", "A15", "A16", "A17", "A18", "A19"]
ComputeUnits = Literal["all", "cpuOnly", "cpuAndGPU", "cpuAndNeuralEngine"]
