"""Orthogonal changes of basis. They spread a few large values over many, which then round well."""

import math
from functools import cache

import numpy as np

from mlprogram.types import Array

BLOCK = 64  # its Hadamard matrix holds only 1/8 and -1/8, which fp16 has exactly


@cache
def hadamard(size: int) -> Array:
    """fp16 [size, size], for a power of two. There is one array, so that graphs store it once."""
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    # Without random signs, a constant block would become one spike.
    signs = np.where(np.random.PCG64(size).random_raw(size) % 2, 1, -1)
    return (matrix * signs / math.sqrt(size)).astype(np.float16)


def in_blocks(x: Array, basis: Array) -> Array:
    """`basis` [size, size] times each block of the last axis."""
    return (x.reshape(-1, len(basis)) @ basis.T.astype(np.float32)).reshape(x.shape)


def rotate_blocks(x: Array, size: int) -> Array:
    """What the core of a matrix gets for the input `x`, if it is compressed with this `block`."""
    return in_blocks(x, hadamard(size)) if size > 1 else x


def inverse_for_weights(basis: Array) -> Array:
    """What a matrix's rows go through when its inputs go through `basis`, as fp16 rounded it."""
    return np.linalg.inv(basis.astype(np.float64)).T


class Rotation:
    """Of a whole axis, by two small matrices: one `within` each block, and one `across` them."""

    def __init__(self, width: int) -> None:
        size = math.gcd(width, BLOCK)
        self.within = np.sign(hadamard(size)).astype(np.float32) / np.float32(math.sqrt(size))
        count = width // size
        angles = np.outer(range(count), range(count)) * math.tau / count
        # Hartley's matrix exists at any size, and its entries are nearly as even as Hadamard's.
        self.across = ((np.cos(angles) + np.sin(angles)) / math.sqrt(count)).astype(np.float32)

    def __call__(self, x: Array) -> Array:
        """Along the last axis."""
        blocks = in_blocks(x, self.within).reshape(-1, len(self.across), len(self.within))
        return (self.across @ blocks).reshape(x.shape)

    def undo(self, x: Array) -> Array:
        blocks = self.across.T @ x.reshape(-1, len(self.across), len(self.within))
        return in_blocks(blocks, self.within.T).reshape(x.shape)
