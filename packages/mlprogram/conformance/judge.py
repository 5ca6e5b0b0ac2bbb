"""Whether an engine's outputs are the expected ones."""

import re
from typing import Any

import numpy as np
from records import Comparison

# What a package with fp16 tensors may be off by in an fp32 form, over the largest expected value.
FP16_SHARE = 0.01


class MismatchError(Exception):
    """Values outside the tolerance. `share` is the worst error over the largest expected value."""

    def __init__(self, error: AssertionError, share: float) -> None:
        super().__init__(error)
        self.share = share


def fp16_tolerance(atol: float, rtol: float) -> tuple[float, float]:
    """What Apple's `compare_backend` makes of a test's tolerance in an fp16 form."""
    return max(100 * atol, 0.5), max(100 * rtol, 0.05)


def judge(comparison: Comparison, outputs: dict[str, Any], *, has_fp16: bool) -> bool:
    """Raise unless the outputs pass. True if they pass only as fp16 values.

    A test whose own tensors are fp16 stays fp16 in its "fp32" form, and an fp16 step is coarser
    than the fp32 tolerance. It must then meet Apple's fp16 tolerance, and `FP16_SHARE` too.
    """
    is_eased = False
    for name, expected in comparison.expected.items():
        found = outputs[name if name in outputs else re.sub(r"\W", "_", name)]
        if comparison.compare_shapes and found.shape != (expected.shape or (1,)):
            raise AssertionError(f"expected shape {expected.shape}, found {found.shape}")
        try:
            np.testing.assert_allclose(found, expected, comparison.rtol, comparison.atol)
        except AssertionError as error:
            exact = expected.astype(float)
            with np.errstate(all="ignore"):
                share = np.abs(found - exact).max() / np.abs(exact).max()
            atol, rtol = fp16_tolerance(comparison.atol, comparison.rtol)
            is_eased = has_fp16 and share <= FP16_SHARE and np.allclose(found, exact, rtol, atol)
            if not is_eased:
                raise MismatchError(error, share) from None
    return is_eased
