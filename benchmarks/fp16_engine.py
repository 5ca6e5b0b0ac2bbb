"""What fp16 emulation costs beside the `numpy` engine, in CPU time on one thread.

python benchmarks/fp16_engine.py BUNDLE      # a bundle from `zenz-coreml build`
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = os.environ["VECLIB_MAXIMUM_THREADS"] = "1"

import statistics
import sys
import time
from pathlib import Path

import numpy as np

import mlprogram

ROUNDS = {1: 15, 64: 5, 512: 3}  # by tokens in the call


def main(bundle: Path) -> None:
    package = bundle / "Artifacts/stateless/zenz-stateless-fp16.mlpackage"
    models = {
        "numpy": mlprogram.load(package, engine="numpy"),
        "numpy-fp16": mlprogram.load(package, engine="numpy-fp16"),
        "with a trace": mlprogram.load(package, trace=mlprogram.Trace()),
    }
    for tokens, rounds in ROUNDS.items():
        ids = np.random.default_rng(0).integers(256, size=(1, tokens), dtype=np.int32)
        seconds: dict[str, list[float]] = {name: [] for name in models}
        for _ in range(rounds):
            for name, model in models.items():
                start = time.process_time()
                model.predict({"input_ids": ids})
                seconds[name].append(time.process_time() - start)
        base = seconds.pop("numpy")
        ratios = (f"{name} {np.median(np.divide(s, base)):.2f}x" for name, s in seconds.items())
        print(f"{tokens} tokens: numpy {statistics.median(base) * 1e3:.0f} ms", *ratios, sep=", ")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
