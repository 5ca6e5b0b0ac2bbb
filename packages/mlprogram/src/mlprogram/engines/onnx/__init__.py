"""The `onnx` engine: the interpreter, with its arithmetic done by ONNX Runtime."""

import logging
from typing import Any

from mlprogram.engines.numpy.model import NumpyModel
from mlprogram.engines.numpy.plan import Plan, make_plan
from mlprogram.engines.numpy.state import BufferState
from mlprogram.engines.onnx import kernels, weights
from mlprogram.engines.onnx.runtime import SessionError, import_runtime
from mlprogram.engines.onnx.segments import fuse
from mlprogram.errors import InputError
from mlprogram.reader.mlpackage.package import Package
from mlprogram.types import Array

_log = logging.getLogger(__name__)


class OnnxModel(NumpyModel):
    """What ONNX Runtime cannot load or run goes to NumPy, so both refuse in the same words."""

    engine = "onnx"

    def __init__(self, package: Package, function: str) -> None:
        import_runtime()
        super().__init__(package, function)
        if kernels.library():
            self.round = kernels.round_to_fp16
        try:
            self._fused = fuse(self._plan, self.program)
        except SessionError as error:
            _log.warning("%s runs in NumPy, as ONNX Runtime cannot load it: %s", self.path, error)
            self._fused = self._plan

    def make_plan(self) -> Plan:
        if not kernels.library():
            return super().make_plan()
        return weights.for_numpy(make_plan(self.program, str(self.path), weights.read_constant))

    def _predict(self, inputs: dict[str, Any], state: BufferState | None) -> dict[str, Any]:
        try:
            return self.run_plan(self._fused, inputs, state)
        except (InputError, SessionError) as error:
            reason = str(error)
        outputs = super()._predict(inputs, state)
        _log.info("%s: a call ran in NumPy, as ONNX Runtime refused it: %s", self.path, reason)
        return outputs

    def evaluate(
        self, values: dict[str, Any], buffers: dict[str, Array], plan: Plan | None = None
    ) -> list[Any]:
        try:
            return super().evaluate(values, buffers, plan or self._fused)
        except (InputError, SessionError):
            return super().evaluate(values, buffers)
