"""What the portable engines refuse at load, so that it cannot surprise anyone at a call."""

import math
import os
from collections import Counter

from mlprogram import ops
from mlprogram.dtypes import compute_dtype
from mlprogram.errors import UnsupportedError, damaged
from mlprogram.reader.program import Function, Op, Variable

_ENGINE_OPS = {"const": {"val"}, "read_state": {"input"}, "write_state": {"input", "data"}}
_FIX = 'Run it on a Mac with engine="coreml".'


def check_support(function: Function, where: str) -> None:
    """Refuse unknown ops and parameters by name, and tensors larger than this machine's memory."""
    used = list(function.body.walk())
    if unknown := sorted({op.type for op in used} - ops.HANDLERS.keys() - _ENGINE_OPS.keys()):
        raise UnsupportedError(
            f"{where}: the portable engines have no op {', '.join(unknown)}. {_FIX}"
        )
    # Blocks side by side may reuse a name, but constants are looked up by name alone.
    defined = Counter(variable.name for op in used for variable in op.outputs)
    if reused := [op.name for op in used if op.is_constant and defined[op.outputs[0].name] > 1]:
        raise UnsupportedError(f"{where}: two blocks define the constant {reused[0]!r}. {_FIX}")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for variable in function.body.inputs:
        _check_size(variable, memory, where)
    for op in used:
        _check_parameters(op, where)
        for variable in op.outputs:
            _check_size(variable, memory, where)


def _check_parameters(op: Op, where: str) -> None:
    handler = ops.HANDLERS.get(op.type)
    known = handler.converters.keys() if handler else _ENGINE_OPS[op.type]
    required = handler.required if handler else _ENGINE_OPS[op.type]
    if unknown := sorted(op.inputs.keys() - known):
        raise UnsupportedError(
            f"{where}: {op.type} {op.name!r} has the parameter {', '.join(unknown)}, "
            f"which the portable engines do not know. {_FIX}"
        )
    if missing := sorted(required - op.inputs.keys()):
        raise damaged(where, f"{op.type} {op.name!r} has no {', '.join(missing)}")


def _check_size(variable: Variable, memory: int, where: str) -> None:
    shape = [size for size in variable.type.shape or () if size is not None]
    needed = math.prod(shape) * compute_dtype(variable.type.dtype).itemsize
    if needed > memory:
        raise UnsupportedError(
            f"{where}: {variable.name!r} has shape {shape} and needs {needed / 2**30:,.0f} GiB, "
            f"but this machine has {memory / 2**30:,.0f} GiB."
        )
