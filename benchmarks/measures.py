"""Measurements that several suites take."""

import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from coreml_model_kit.jobs.benchmark import timed
from mlprogram.engines.numpy.constants import Compressed, find_constants
from mlprogram.reader.mlpackage.package import Package
from mlprogram.reader.program import Constant


def memory_bandwidth() -> float:
    """Bytes a second: the best of several matrix-vector products over 1 GiB, far past any cache."""
    matrix, vector = np.ones((2**18, 2**10), np.float32), np.ones(2**10, np.float32)
    return matrix.nbytes / min(timed(lambda: matrix @ vector)[1] for _ in range(9))


def weight_bytes(*packages: Path) -> int:
    """The weights that one call of each package multiplies by: as stored, or at two bytes each."""
    total = 0
    for package in map(Package, packages):
        function = package.function(package.description.default_function)
        constants = find_constants(function)
        for op in (op for op in function.body.ops if op.type in ("conv", "linear", "matmul")):
            total += sum(_bytes(constants[name]) for name in op.reads() if name in constants)
    return total


def _bytes(constant: Constant) -> int:
    if isinstance(constant, Compressed):
        return sum(each.blob.size for each in constant.sources.values() if each.blob)
    return 2 * math.prod(filter(None, constant.type.shape or ()))


def run_command(*command: str | Path) -> tuple[str, dict[str, float]]:
    """What a command prints, and its seconds and peak memory from start to exit."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise RuntimeError(f"{command[0]} failed: {errors.read()[-500:]}")
        peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        return output.read(), {"seconds": seconds, "peak_mib": peak}
