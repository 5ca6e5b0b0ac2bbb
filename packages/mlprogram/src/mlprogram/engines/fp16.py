"""The `numpy-fp16` engine: the reference engine, rounding once after each fp16 op."""

from typing import Any

import numpy as np

from mlprogram.arrays import round_to_fp16
from mlprogram.engines.interpreter import NumpyModel
from mlprogram.findings import Finding
from mlprogram.reader.package import Package
from mlprogram.reader.program import Op
from mlprogram.trace import Trace


class Fp16Model(NumpyModel):
    engine = "numpy-fp16"

    def __init__(self, package: Package, function: str, trace: Trace | None) -> None:
        super().__init__(package, function)
        self._trace = trace

    def finish_op(self, op: Op, arguments: dict[str, Any], results: list[Any]) -> list[Any]:
        for index, output in enumerate(op.outputs):
            if output.type.kind == "tensor" and output.type.dtype == "float16":
                peak = float(np.abs(results[index]).max(initial=0))
                results[index] = round_to_fp16(results[index])
                if self._trace is not None:
                    self._trace.peaks[op.name] = max(peak, self._trace.peaks.get(op.name, 0))
                    if not np.isfinite(results[index]).all():
                        fault = Finding(rule="fp16-overflow", where=op.name, message="not finite")
                        self._trace.faults.append(fault)
        return results
