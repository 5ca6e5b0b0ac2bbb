"""What each generation of Neural Engine takes. docs/reference/lint-rules.md has the sources.

The first three rows are the ane-guide's. The M4's limits are those at which Apple's compiler was
seen to refuse, and its ops those that Core ML's compute plan accepted.
"""

from dataclasses import dataclass, replace
from typing import get_args

from mlprogram.errors import InputError
from mlprogram.types import Chip


@dataclass(frozen=True, kw_only=True)
class Limits:
    """`chips` share them. `lacks` are the ops that only later chips have."""

    chips: tuple[Chip, ...]
    width: int
    contraction: int
    kernel_width: int
    kernel_height: int
    lacks: frozenset[str]


MAX_CHANNELS = 65536
MAX_POOL_WIDTH = 8

# The guide has topk and lookups from the M2 on, but an M3 was seen to leave them to the CPU:
# https://github.com/roboflow/rf-detr/pull/1495
_FROM_M4 = frozenset({"gather", "gather_along_axis", "gather_nd", "logical_and", "topk"})
_FROM_M3 = frozenset({"cos", "random_uniform", "sin"})
_FROM_M2 = frozenset({"affine", "resample"})

# No phone was measured, so one is never put in a later row than the guide puts it.
_M1 = Limits(
    chips=("M1", "A13", "A14"),
    width=16384,
    contraction=16384,
    kernel_width=13,
    kernel_height=29,
    lacks=_FROM_M2 | _FROM_M3 | _FROM_M4,
)
GENERATIONS = (
    _M1,
    replace(_M1, chips=("M2", "A15"), lacks=_FROM_M3 | _FROM_M4),
    replace(_M1, chips=("M3", "A16", "A17"), lacks=_FROM_M4),
    Limits(
        chips=("M4", "M5", "M6", "A18", "A19"),
        width=65536,
        contraction=32768,
        kernel_width=15,
        kernel_height=31,
        lacks=frozenset(),
    ),
)


def limits_of(chip: str | None) -> Limits:
    """With no chip, the oldest: it is the strictest in every respect."""
    for limits in GENERATIONS:
        if chip is None or chip in limits.chips:
            return limits
    raise InputError(f"chip: expected one of {', '.join(get_args(Chip))}; found {chip!r}.")


def first_with(op_type: str) -> Chip:
    return next(each.chips[0] for each in GENERATIONS if op_type not in each.lacks)
