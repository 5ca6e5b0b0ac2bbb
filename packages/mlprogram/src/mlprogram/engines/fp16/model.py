"""The `numpy-fp16` engine: fp16 operands, a wide accumulator, one rounding for each result.

Subnormals are kept. Results are IEEE's with or without a trace: where the Neural Engine would give
something else, the trace says so, and the value is left alone.
"""

from typing import Any

from mlprogram.analysis.dataflow import MOVES, Dataflow
from mlprogram.engines.fp16.watcher import Watcher
from mlprogram.engines.numpy.model import Excerpt, NumpyModel
from mlprogram.engines.numpy.rounding import round_with_peak
from mlprogram.engines.numpy.state import BufferState
from mlprogram.reader.mlpackage.package import Package
from mlprogram.reader.program import Op
from mlprogram.trace import Trace


class Fp16Model(NumpyModel):
    engine = "numpy-fp16"

    def __init__(self, package: Package | Excerpt, function: str, trace: Trace | None) -> None:
        super().__init__(package, function)
        site = (package.path.resolve(), function)
        self._watcher = None if trace is None else Watcher(Dataflow(self.program), trace, site)

    def finish_op(self, op: Op, arguments: dict[str, Any], results: list[Any]) -> list[Any]:
        for index, output in enumerate(op.outputs):
            if output.type.kind != "tensor" or output.type.dtype != "float16":
                if self._watcher and op.type == "cast":
                    self._watcher.cast(op, arguments["x"])
                continue
            exact = results[index]
            if op.type not in MOVES:
                results[index], peak = round_with_peak(exact)
                if self._watcher:
                    self._watcher.computed(op, index, arguments, exact, peak)
            elif self._watcher:
                self._watcher.moved(op, index, arguments, exact)
        return results

    def _predict(self, inputs: dict[str, Any], state: BufferState | None) -> dict[str, Any]:
        if self._watcher:
            self._watcher.given(inputs)
        return super()._predict(inputs, state)
