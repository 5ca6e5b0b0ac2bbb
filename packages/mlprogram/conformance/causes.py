"""Why a comparison failed. A failure with a known cause still counts as a failure."""

import re
from collections.abc import Sequence

import numpy as np
from records import Record

import mlprogram
from mlprogram.arrays import Array

UNEXPLAINED = "Unexplained."
REFUSED = "The engine refuses the package at load."

_FP16 = (
    "The test's own tensors are fp16 even in its fp32 form, and the fp32 tolerance is finer than "
    "an fp16 step. No value is off by more than 2^-8 of the largest."
)
_NEURAL_NETWORK = "The test first predicts with a neural network, which is not an ML Program."
# A test's name, the greatest error as a share of the largest value, and the cause.
_KNOWN = (
    (
        r"TestCropResize::test_builder_to_backend_ios1[67]",
        1e-4,
        "The expected value is typed as 7.899, where bilinear interpolation gives 7.9.",
    ),
    (
        r"iOS15/.*TestCropResize::test_builder_to_backend_smoke",
        np.inf,
        "A normalised box lies wholly outside [0, 1], which the op's definition forbids.",
    ),
    (
        r"TestNormalizationLocalResponseNorm::test_builder_to_backend_smoke",
        1e-2,
        "The expected values normalise a rank-3 input across axis 0. The op's definition says 1.",
    ),
    (
        r"iOS14/.*TestUpsampleBilinear::test_builder_to_backend_stress.*-False-False\]",
        np.inf,
        "Apple expects it to fail on Core ML: the op lacks torch's `recompute_scale_factor=False`.",
    ),
)


class NeuralNetworkError(Exception):
    """A test asked for a prediction from Core ML's older model format."""


class MismatchError(Exception):
    """Values outside the tolerance. `share` is the worst error over the largest expected value."""

    def __init__(
        self, error: AssertionError, pairs: Sequence[tuple[Array, Array]], *, has_fp16: bool
    ) -> None:
        super().__init__(error)
        self.has_fp16 = has_fp16
        with np.errstate(all="ignore"):
            shares = [
                np.abs(found - expected.astype(float)).max() / (np.abs(expected).max() or 1)
                for found, expected in pairs
            ]
        self.share = np.max(shares)


def cause(record: Record, failure: BaseException) -> str:
    if isinstance(failure, mlprogram.UnsupportedError):
        return REFUSED
    if isinstance(failure, NeuralNetworkError):
        return _NEURAL_NETWORK
    if isinstance(failure, MismatchError):
        for pattern, limit, reason in _KNOWN:
            if re.search(pattern, record.test) and failure.share <= limit:
                return reason
        if failure.has_fp16 and failure.share <= 2**-8:
            return _FP16
    return UNEXPLAINED
