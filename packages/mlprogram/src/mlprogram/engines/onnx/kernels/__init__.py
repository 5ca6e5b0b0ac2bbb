"""Kernels in C for what ONNX Runtime does slowly, compiled at first use and then cached.

They need x86-64 Linux, AVX2 and a C compiler. Elsewhere the lowering uses the runtime's own ops.
"""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from mlprogram.caches import compiled_cache
from mlprogram.engines.numpy.rounding import round_quickly
from mlprogram.types import Array

DOMAIN = "mlprogram"

_SOURCES = Path(__file__).parent
_FLAGS = ("-O2", "-ffp-contract=fast", "-fno-math-errno", "-shared", "-fPIC", "-fvisibility=hidden")
_NEEDED, _WELCOME = ("avx2", "fma", "f16c"), ("avx512f",)

_log = logging.getLogger(__name__)


def instruction_sets() -> tuple[str, ...]:
    """Those that the kernels can use here, or none if one that they need is missing."""
    try:
        words = set(Path("/proc/cpuinfo").read_text().partition("\n\n")[0].split())
    except OSError:
        return ()
    if platform.machine() != "x86_64" or not words.issuperset(_NEEDED):
        return ()
    return (*_NEEDED, *(name for name in _WELCOME if name in words))


@cache
def library() -> Path | None:
    """The compiled kernels, or None if this machine cannot have them."""
    if not (sets := instruction_sets()):
        return None
    try:
        compiler = shlex.split(os.environ.get("CC") or "cc")
        return _cached([*compiler, *_FLAGS, *(f"-m{name}" for name in sets)])
    except (OSError, RuntimeError, ValueError) as error:
        _log.info("The onnx engine runs without its kernels, and more slowly: %s", error)
        return None


def _cached(command: list[str]) -> Path:
    digest = hashlib.sha256(repr(command).encode())
    for source in sorted(_SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    path = compiled_cache().absolute() / f"kernels-{digest.hexdigest()[:16]}.so"
    try:
        _load(path)
    except OSError:  # not there yet, damaged, or left by a machine with another C library
        _compile(command, path)
        _load(path)
    return path


def _load(path: Path) -> None:
    """Loading a damaged library would crash, not fail. So each ends in a digest of the rest."""
    sealed = path.read_bytes()
    if sealed != _sealed(sealed[: -hashlib.sha256().digest_size]):
        raise OSError(f"{path} is damaged")
    ctypes.CDLL(str(path))


def _sealed(content: bytes) -> bytes:
    return content + hashlib.sha256(content).digest()


def _compile(command: list[str], path: Path) -> None:
    """The library appears whole or not at all, so processes may race."""
    if not shutil.which(command[0]):
        raise RuntimeError(f"there is no {command[0]!r}. Install a C compiler, or name one in $CC.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".compile-") as scratch:
        built = Path(scratch, path.name)
        arguments = [*command, "-o", str(built), *map(str, sorted(_SOURCES.glob("*.c")))]
        done = subprocess.run(arguments, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise RuntimeError(f"{command[0]!r} did not compile them. {done.stderr}".strip())
        built.write_bytes(_sealed(built.read_bytes()))
        built.rename(path)


def round_to_fp16(values: Array) -> Array:
    """As `round_quickly`, in one pass. Only for a machine that has the `library`."""
    if values.dtype != np.float32:
        return round_quickly(values)
    dense = np.asarray(values, order="C")
    rounded = np.empty_like(dense)
    _rounder()(rounded.ctypes.data, dense.ctypes.data, dense.size)
    return rounded


@cache
def _rounder() -> Callable[[int, int, int], None]:
    function = ctypes.CDLL(str(library())).round_to_fp16
    function.argtypes, function.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t), None
    return function
