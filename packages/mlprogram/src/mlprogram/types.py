"""The aliases that every layer uses. A command line reads them before it has imported NumPy."""

import os
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import numpy as np

    Array = np.ndarray[Any, Any]
else:
    Array = Any

Shape = tuple[int, ...]
StrPath = str | os.PathLike[str]

Engine = Literal["auto", "coreml", "numpy", "numpy-fp16", "onnx"]
ComputeUnits = Literal["all", "cpuOnly", "cpuAndGPU", "cpuAndNeuralEngine"]
