"""Random checkpoints, for stand-ins, tests and benchmarks. Needs the `build` extra."""

import json
import math
import struct
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

import ml_dtypes
import numpy as np

from mlprogram.types import Array, Shape

_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_CHUNK = 2**24

Spread = Callable[[str, Shape], tuple[float, float]]
"""The mean and the standard deviation for a tensor, from its name and shape."""


def default_spread(name: str, shape: Shape) -> tuple[float, float]:
    """Matrices keep a signal's size. Norms and biases are random too, or they would hide faults."""
    if len(shape) > 1:
        return 0.0, math.prod(shape[1:]) ** -0.5
    return (0.0, 0.1) if name.endswith("bias") else (1.0, 0.1)


def write_random_safetensors(
    path: Path,
    shapes: Mapping[str, Shape],
    *,
    dtype: str = "F32",
    seed: int = 0,
    spread: Spread = default_spread,
    given: Mapping[str, Array] | None = None,
) -> None:
    """Write normal values in pieces, so that a file of any size takes little memory.

    `given` has tensors to store as they are, int64 or float32. The library's own writer would
    need every tensor in memory at once.
    """
    given = given or {}
    stored = np.dtype(_DTYPES[dtype])
    entries = [
        (name, "I64" if a.dtype == np.int64 else "F32", a.shape, a.itemsize)
        for name, a in given.items()
    ]
    entries += [(name, dtype, shape, stored.itemsize) for name, shape in shapes.items()]
    header, offset = {}, 0
    for name, kind, shape, itemsize in entries:
        end = offset + math.prod(shape) * itemsize
        header[name] = {"dtype": kind, "shape": list(shape), "data_offsets": [offset, end]}
        offset = end
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)

    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        file.writelines(array.tobytes() for array in given.values())
        for name, shape in shapes.items():
            random = np.random.default_rng([seed, zlib.crc32(name.encode())])
            mean, deviation = spread(name, shape)
            for done in range(0, math.prod(shape), _CHUNK):
                values = random.standard_normal(min(_CHUNK, math.prod(shape) - done), np.float32)
                file.write((mean + deviation * values).astype(stored).tobytes())
