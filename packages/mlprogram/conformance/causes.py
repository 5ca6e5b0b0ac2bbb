"""Why a comparison failed. A failure with a known cause still counts as a failure."""

import re

import numpy as np
from judge import MismatchError
from records import Record

import mlprogram

UNEXPLAINED = "Unexplained."
REFUSED = "The engine refuses the package at load."

_NEURAL_NETWORK = "The test first predicts with a neural network, which is not an ML Program."
_UNDEFINED = (
    "A negative index, not validated, is undefined from iOS 17, and the test wants a wrong answer. "
    "The engine counts it from the end."
)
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
        r"TestResample::test_builder_to_backend_smoke.*-float16\]",
        1e-3,
        "The coordinates are an fp16 input, and the expected values use them unrounded.",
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


class NotRefusedError(Exception):
    """A prediction that the test wants to fail gave a result."""


def cause(record: Record, failure: BaseException) -> str:
    if isinstance(failure.__cause__ or failure, mlprogram.UnsupportedError):
        return REFUSED
    if isinstance(failure, NeuralNetworkError):
        return _NEURAL_NETWORK
    if isinstance(failure, NotRefusedError) and "AssertionError" in (record.stopped or ""):
        return _UNDEFINED
    if isinstance(failure, MismatchError):
        for pattern, limit, reason in _KNOWN:
            if re.search(pattern, record.test) and failure.share <= limit:
                return reason
    return UNEXPLAINED
