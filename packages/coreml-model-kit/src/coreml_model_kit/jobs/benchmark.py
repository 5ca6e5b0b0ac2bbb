"""Time and memory, measured in a process that has done nothing else."""

import logging
import pickle
import platform
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ParamSpec, Self, TypeVar

from bundle_spec import Session
from mlprogram import Error

_P = ParamSpec("_P")
_T = TypeVar("_T")


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """The fields that every recorded benchmark has. `digest` identifies the packages timed."""

    machine: str
    compute_units: dict[str, str]
    stand_in: bool
    digest: str

    @classmethod
    def of(cls, session: Session, **results: Any) -> Self:
        manifest = session.manifest
        return cls(
            machine=describe_machine(),
            compute_units={name: session.compute_units(name) for name in manifest["graphs"]},
            stand_in=manifest.get("stand_in", False),
            digest=session.digest,
            **results,
        )


def in_fresh_process(function: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Call a module-level function in a new interpreter.

    multiprocessing would import the caller's main script there, and all that it imports.
    """
    job = pickle.dumps((function, args, kwargs))
    # Its own process group keeps Ctrl-C from printing a traceback there. `run` kills it instead.
    command = [sys.executable, "-P", "-m", __name__]
    worker = subprocess.run(command, input=job, stdout=subprocess.PIPE, process_group=0)
    if worker.returncode != 0:
        raise Error(f"The measuring process ended with status {worker.returncode}.")
    result = pickle.loads(worker.stdout)
    if isinstance(result, Exception):
        raise result
    return result


def timed(function: Callable[[], _T]) -> tuple[_T, float]:
    """A call's result, and the seconds that it took."""
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def peak_memory_mib() -> float:
    """This process's greatest resident size so far."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    # On Linux, ru_maxrss starts at the parent's size.
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 2**10


def describe_machine() -> str:
    return f"{platform.platform()}, Python {platform.python_version()}"


def _work() -> None:
    function, args, kwargs = pickle.load(sys.stdin.buffer)
    results, sys.stdout = sys.stdout.buffer, sys.stderr
    logging.disable()  # the caller has already logged the bundle's notices
    try:
        result = function(*args, **kwargs)
    except (Error, OSError, MemoryError) as error:
        result = error
    pickle.dump(result, results)


if __name__ == "__main__":
    _work()
