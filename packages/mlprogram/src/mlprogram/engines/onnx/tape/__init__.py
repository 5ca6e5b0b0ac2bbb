"""A function, for one set of input shapes, as a list of instructions that the kernels play."""

from mlprogram.engines.onnx.tape.player import Tape
from mlprogram.engines.onnx.tape.recorder import record

__all__ = ["Tape", "record"]
