"""Where our side of a row spends its time: each kernel of ONNX Runtime, and all the rest."""

import json
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.rows import Figure
from benchmarks.workers import prepare_quietly
from benchmarks.workspace import Workspace
from mlprogram.engines.onnx.runtime import import_runtime

_SHOWN = 10


def profile(figure: Figure, workspace: Workspace) -> str:
    """One run of a job. The rest includes the profiler's own cost, which is high for small ops."""
    runtime, sessions = import_runtime(), list[Any]()
    open_session = runtime.InferenceSession

    with tempfile.TemporaryDirectory() as scratch:

        def open_profiled(model: bytes, options: Any, *others: Any, **named: Any) -> Any:
            options.enable_profiling = True
            options.profile_file_prefix = f"{scratch}/{len(sessions)}"
            sessions.append(open_session(model, options, *others, **named))
            return sessions[-1]

        with mock.patch.object(runtime, "InferenceSession", open_profiled):
            job = prepare_quietly(figure.side, workspace)[figure.job]
            start = time.time_ns()
            job()
            total = (time.time_ns() - start) / 1e9

        kernels: Counter[str] = Counter()
        for session in sessions:
            since = (start - session.get_profiling_start_time_ns()) / 1e3
            for event in json.loads(Path(session.end_profiling()).read_bytes()):
                if event["cat"] == "Node" and event["ts"] >= since:
                    kernels[event["args"]["op_name"]] += event["dur"]

    seconds = {name: microseconds / 1e6 for name, microseconds in kernels.most_common(_SHOWN)}
    seconds["other kernels"] = kernels.total() / 1e6 - sum(seconds.values())
    seconds["the rest"] = total - kernels.total() / 1e6
    return "\n".join(f"  {n:24}{each:9.3f} s {each / total:6.1%}" for n, each in seconds.items())
