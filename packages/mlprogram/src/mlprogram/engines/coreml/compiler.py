"""Apple's compiler, and a cache in front of it. macOS only."""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType

from mlprogram.caches import compiled_cache
from mlprogram.errors import PackageError, UnsupportedError
from mlprogram.toolchain import import_coremltools

_first_user: int | None = None  # the id of the process that reached for Core ML


def macos_version() -> tuple[int, ...]:
    return tuple(int(part) for part in platform.mac_ver()[0].split(".") if part.isdecimal())


def require_macos(purpose: str) -> None:
    if sys.platform != "darwin":
        raise UnsupportedError(f"{purpose} needs macOS, and this machine runs {sys.platform}.")


def require_core_ml(purpose: str) -> ModuleType:
    """coremltools, on a machine where it can reach Core ML."""
    require_macos(purpose)
    refuse_forked(purpose)
    return import_coremltools()


def refuse_forked(purpose: str) -> None:
    """Call before Core ML, which aborts in a fork of its user (apple/coremltools#963)."""
    global _first_user
    _first_user = _first_user or os.getpid()
    if _first_user != os.getpid():
        raise UnsupportedError(
            f"{purpose} cannot work in a process that was forked from one that had used Core ML. "
            'Start workers with multiprocessing.get_context("spawn"), and load the model in each.'
        )


def compile_package(
    package: Path, destination: Path, *, target: tuple[str, str] | None = None
) -> None:
    """Compile to `destination`, a new `.mlmodelc` folder that appears whole or not at all.

    `target` is a platform and its version, such as ("ios", "18.0"), and needs Xcode. Without one,
    Core ML compiles for this Mac.
    """
    require_macos("Compiling a package")
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".compile-") as scratch:
        # Core ML cannot follow the Hub cache's symlinks, and wants these two suffixes.
        source = Path(scratch, "model.mlpackage").absolute()
        compiled = source.with_suffix(".mlmodelc")
        shutil.copytree(package, source)
        if target is None:
            _compile_with_core_ml(package, source, compiled)
        else:
            _compile_with_xcode(package, source, compiled, *target)
        _move(compiled, destination)


def _move(compiled: Path, destination: Path) -> None:
    try:
        compiled.rename(destination)
    except OSError:
        if not destination.is_dir():  # else another process has just compiled it
            raise


def _compile_with_core_ml(package: Path, source: Path, compiled: Path) -> None:
    ct = require_core_ml("Compiling a package")
    try:
        ct.models.utils.compile_model(str(source), str(compiled))
    except Exception as error:  # coremltools raises bare Exceptions
        raise PackageError(f"{package}: Core ML could not compile it: {error}") from error


def _compile_with_xcode(
    package: Path, source: Path, compiled: Path, system: str, version: str
) -> None:
    if _xcrun("--find", "coremlcompiler").returncode:
        raise UnsupportedError(
            f"Compiling for {system} {version} needs Xcode's coremlcompiler, which the Command "
            "Line Tools lack. Install Xcode, and choose it with `sudo xcode-select --switch`. "
            "Or use the portable compiler."
        )
    target = ("--platform", system, "--deployment-target", version)
    run = _xcrun("coremlcompiler", "compile", str(source), str(compiled.parent), *target)
    if run.returncode or not compiled.is_dir():
        said = " ".join((run.stderr or run.stdout).split()) or f"exit status {run.returncode}"
        raise PackageError(f"{package}: Xcode could not compile it for {system} {version}: {said}")


def _xcrun(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["xcrun", *arguments], capture_output=True, text=True, errors="replace")


def compiled_copy(package: Path) -> Path:
    """The package's `.mlmodelc` in the user's cache, compiled at first use.

    The path is stable, so Core ML's own cache of device programs is hit too. A package that has
    changed loses its older copies. A copy's name ends in a digest of its files' names and sizes,
    so one that has lost a file, or the end of one, is compiled again.
    """
    cache = compiled_cache()
    place = hashlib.sha256(os.fsencode(package.resolve())).hexdigest()[:16]
    stem = f"{place}-{_fingerprint(package)}"
    for copy in cache.glob(f"{place}-*.mlmodelc"):
        if copy.stem == f"{stem}-{_inventory(copy)}":
            return copy
        shutil.rmtree(copy, ignore_errors=True)
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache, prefix=".compile-") as scratch:
        compile_package(package, compiled := Path(scratch, "model.mlmodelc"))
        _move(compiled, copy := cache / f"{stem}-{_inventory(compiled)}.mlmodelc")
    return copy


def _inventory(compiled: Path) -> str:
    files = (path for path in compiled.rglob("[!.]*") if path.is_file())  # not Finder's own
    sizes = sorted((str(file.relative_to(compiled)), file.stat().st_size) for file in files)
    return hashlib.sha256(repr(sizes).encode()).hexdigest()[:16]


def _fingerprint(package: Path) -> str:
    """Changes with the OS and with any file. Weights count by size and time: hashing is slow."""
    digest = hashlib.sha256(repr(macos_version()).encode())
    for file in sorted(path for path in package.rglob("*") if path.is_file()):
        status = file.stat()
        digest.update(repr((file.name, status.st_size, status.st_ctime_ns)).encode())
    return digest.hexdigest()[:16]
