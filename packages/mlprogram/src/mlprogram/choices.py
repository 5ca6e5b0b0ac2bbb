"""What may run a program. A command line offers these before it has imported any engine."""

from typing import Literal

Engine = Literal["auto", "coreml", "numpy", "numpy-fp16", "onnx"]
ComputeUnits = Literal["all", "cpuOnly", "cpuAndGPU", "cpuAndNeuralEngine"]
