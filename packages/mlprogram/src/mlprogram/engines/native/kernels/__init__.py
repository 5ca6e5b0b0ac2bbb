"""The kernels in C that play a tape, compiled at first use and then cached.

They need x86-64 Linux, AVX2 and a C compiler. Elsewhere models run in NumPy.
"""

import ctypes
import hashlib
import logging
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from mlprogram.caches import compiled_cache

_SOURCES = Path(__file__).parent
_FLAGS = ("-O2", "-ffp-contract=fast", "-fno-math-errno", "-fwrapv", "-fno-strict-aliasing")
_LINKING = ("-shared", "-fPIC", "-fvisibility=hidden", "-pthread")
_NEEDED, _WELCOME = ("avx2", "fma", "f16c"), ("avx512f", "avx512vbmi")

_MOST_THREADS = 8  # by default
_SLOWER = "Models run in NumPy, several times slower, without the native engine's kernels: %s"

_ADDRESS, _COUNT = ctypes.c_void_p, ctypes.c_size_t
_SIGNATURES = {
    "play": (None, _ADDRESS, ctypes.POINTER(ctypes.c_int64), _COUNT, _ADDRESS, _COUNT),
    "read_state": (None, _ADDRESS, _ADDRESS, _COUNT),
    "write_state": (ctypes.c_float, _ADDRESS, _ADDRESS, _COUNT),
}

NUMBERS = {
    name: int(value or index)
    for members in re.findall(r"typedef enum {(.*?)}", (_SOURCES / "tape.h").read_text(), re.DOTALL)
    for index, (name, value) in enumerate(re.findall(r"(\w+)(?: = (\d+))?", members))
}
"""The members of the enums in `tape.h`, by name."""

_log = logging.getLogger(__name__)


def thread_count() -> int:
    """`OMP_NUM_THREADS`, as for NumPy's own products, else the cores that this process may use."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


def _processor() -> set[str]:
    """The words of Linux's description of it."""
    try:
        return set(Path("/proc/cpuinfo").read_text().partition("\n\n")[0].split())
    except OSError:
        return set()


def _weight_locality() -> int:
    """For `__builtin_prefetch`. On AMD, weights come fastest as used once, which leaves the caches
    to other data. On an Intel Xeon that halves their rate, so they go to the second level."""
    return 0 if "AuthenticAMD" in _processor() else 2


def instruction_sets() -> tuple[str, ...]:
    """Those that the kernels can use here, or none if one that they need is missing."""
    words = _processor()
    if platform.machine() != "x86_64" or not words.issuperset(_NEEDED):
        return ()
    return (*_NEEDED, *(name for name in _WELCOME if name in words))


@cache
def library() -> ctypes.CDLL | None:
    """The compiled kernels, or None if this machine cannot have them."""
    if not (sets := instruction_sets()):
        _log.warning(_SLOWER, "they need x86-64 Linux, on a processor with AVX2.")
        return None
    try:
        compiler = shlex.split(os.environ.get("CC") or "cc")
        tuning = [*(f"-m{name}" for name in sets), f"-DWEIGHT_LOCALITY={_weight_locality()}"]
        return _cached([*compiler, *_FLAGS, *_LINKING, *tuning])
    except (OSError, RuntimeError, ValueError) as error:
        _log.warning(_SLOWER, error)
        return None


def _cached(command: list[str]) -> ctypes.CDLL:
    digest = hashlib.sha256(repr(command).encode())
    for source in sorted(_SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    path = compiled_cache().absolute() / f"kernels-{digest.hexdigest()[:16]}.so"
    try:
        return _load(path)
    except OSError:  # not there yet, damaged, or left by a machine with another C library
        _compile(command, path)
        return _load(path)


def _load(path: Path) -> ctypes.CDLL:
    """Loading a damaged library would crash, not fail. So each ends in a digest of the rest."""
    sealed = path.read_bytes()
    if sealed != _sealed(sealed[: -hashlib.sha256().digest_size]):
        raise OSError(f"{path} is damaged")
    loaded = ctypes.CDLL(str(path))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


def _sealed(content: bytes) -> bytes:
    return content + hashlib.sha256(content).digest()


def _compile(command: list[str], path: Path) -> None:
    """The library appears whole or not at all, so processes may race."""
    if not shutil.which(command[0]):
        raise RuntimeError(f"there is no {command[0]!r}. Install a C compiler, or name one in $CC.")
    path.parent.mkdir(parents=True, exist_ok=True)
    _log.warning("Compiling the native engine's kernels into %s. This is done once.", path.parent)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".compile-") as scratch:
        built = Path(scratch, path.name)
        arguments = [*command, "-o", str(built), *map(str, sorted(_SOURCES.glob("*.c"))), "-lm"]
        done = subprocess.run(arguments, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise RuntimeError(f"{command[0]!r} did not compile them. {done.stderr}".strip())
        built.write_bytes(_sealed(built.read_bytes()))
        built.rename(path)
