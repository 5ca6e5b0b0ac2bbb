"""Times `coreml-bundle validate` beside `sha256sum`.

    python benchmarks/validate.py [BUNDLE ...]

Without a bundle it makes one of 2 GiB of sidecars. Runs are interleaved, with the files cached.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

RUNS = 3
COMMAND = str(Path(sys.executable).with_name("coreml-bundle"))
SHA256SUM = ["sha256sum"] if shutil.which("sha256sum") else ["shasum", "-a", "256"]


def run(command: list[str]) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak MiB."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command[:3])} failed")
    peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak


def compare(title: str, commands: dict[str, list[str]]) -> None:
    """Prints each command's medians, and their ratios to the first command's."""
    rounds = [[run(command) for command in commands.values()] for _ in range(RUNS)]
    medians = [
        [*map(statistics.median, zip(*runs, strict=True))] for runs in zip(*rounds, strict=True)
    ]
    print(title)
    for name, (wall, cpu, peak) in zip(commands, medians, strict=True):
        times = f"wall {wall:6.2f} s ({wall / medians[0][0]:.2f}x)"
        print(
            f"  {name:18} {times}  CPU {cpu:6.2f} s ({cpu / medians[0][1]:.2f}x)  {peak:4.0f} MiB"
        )


def make(root: Path) -> Path:
    """A bundle of two float16 sidecars of 1 GiB, whose every value is checked."""
    import numpy as np

    import bundle_spec

    block = np.random.default_rng(0).random(2**19).astype(np.float16)
    with bundle_spec.create(root, name="benchmark", version="1.0.0") as draft:
        for index in range(2):
            with draft.path(f"{index}.bin").open("wb") as file:
                file.writelines([block.data] * 1024)
            draft.declare_sidecar(f"{index}.bin", block.dtype, [1024, block.size])
    return root


def main() -> None:
    # Another process makes the bundle, since a child's peak memory starts at its parent's.
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1) as maker:
        given = [*map(Path, sys.argv[1:])]
        for root in given or [maker.submit(make, Path(scratch, "sidecars")).result()]:
            files = [path for path in root.rglob("*") if path.is_file()]
            size = sum(path.stat().st_size for path in files)
            commands = {
                "sha256sum": [*SHA256SUM, *map(str, files)],
                "validate": [COMMAND, "validate", str(root)],
                "validate --quick": [COMMAND, "validate", "--quick", str(root)],
            }
            compare(f"{root.name}: {size / 2**20:,.0f} MiB in {len(files)} files", commands)


if __name__ == "__main__":
    main()
