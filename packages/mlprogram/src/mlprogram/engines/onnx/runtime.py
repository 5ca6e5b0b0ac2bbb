"""ONNX Runtime, set up to compute what a graph says and to leave the process as it found it."""

import ctypes
import os
from importlib.util import find_spec
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

from mlprogram.engines.onnx.encoding import Encoded
from mlprogram.types import Array

_FATAL_ONLY = 4
_MOST_THREADS = 8  # by default: a bundle can have dozens of sessions, each with its own
_sessions: WeakValueDictionary[tuple[bytes, bool], Any] = WeakValueDictionary()


class SessionError(Exception):
    """ONNX Runtime refused a graph or a call. Never reaches a user: NumPy has the last word."""


def is_available() -> bool:
    """Without importing it, which takes longer than loading a model that the kernels can run."""
    return find_spec("onnxruntime") is not None


def import_runtime() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, at import
    try:
        import onnxruntime
    except ImportError as error:
        raise SessionError(str(error)) from error
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def thread_count() -> int:
    """`OMP_NUM_THREADS`, as for NumPy's own products, else the cores that this process may use."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


class Session:
    """Runs one encoded graph. Equal graphs, as a model's layers often are, share the runtime's."""

    def __init__(self, encoded: Encoded, *, spins: bool) -> None:
        self._outputs = encoded.outputs
        self._key = encoded.model, spins
        self._connect()

    def _connect(self) -> None:
        self._session = _sessions[self._key] = _sessions.get(self._key) or _open(*self._key)
        self._process = os.getpid()

    def run(self, **feeds: Array) -> tuple[Array, ...]:
        if self._process != os.getpid():
            self._connect()
        try:
            return tuple(self._session.run(self._outputs, feeds))
        except Exception as error:  # its errors share no narrower base
            raise SessionError(str(error)) from error


def _abandon_sessions() -> None:
    """A forked child has its parent's sessions without their threads, so it opens its own.

    Freeing one would wait for those threads for ever. A reference that nothing owns prevents that,
    even at exit, when a list of them would be cleared.
    """
    for session in _sessions.values():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))
    _sessions.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_sessions)


def _open(model: bytes, spins: bool) -> Any:
    runtime = import_runtime()
    options = runtime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = thread_count()
    # The lowering does its own fusing, and these passes would be most of a load's time.
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Each session has its own threads. Left spinning, they would take the cores from the next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spins)))
    try:
        return runtime.InferenceSession(
            model, options, ["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:
        raise SessionError(str(error)) from error
