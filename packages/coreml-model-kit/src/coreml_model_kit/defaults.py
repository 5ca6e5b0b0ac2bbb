"""Defaults that the jobs share with the command lines, which import a job only to run it."""

import logging
import re
from typing import Literal, get_args

from mlprogram import InputError

DEFAULT_WHISPER = "openai/whisper-tiny"
COMPRESSION_RECORD = "compression.json"
OWN_TEXTS, NO_CALIBRATION = "self", "none"  # what `--calibration` takes, besides a file

MIXED_BITS = 5.0
"""Under `--size`, for the steps that come before the widths: they need only know of a mix."""

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) *([kmg]i?b|b)", re.IGNORECASE)
_UNITS = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}

CacheWrite = Literal["slice", "blend"]

_log = logging.getLogger(__name__)


def check_cache_write(form: str) -> None:
    if form not in get_args(CacheWrite):
        raise InputError(f"--cache-write: expected slice or blend, found {form!r}.")


def check_plain_bits(bits: float) -> None:
    """For a model with no calibration, which has nothing to choose a mix of widths by."""
    if bits not in (4, 6, 8, 16):
        raise InputError(f"--bits: expected 4, 6, 8 or 16; found {bits:g}.")
    if bits == 4:
        _log.warning(
            "With no calibration, 4 bits changed a third of a trained model's first choices, "
            "so `verify` is likely to fail. 6 bits changed a tenth."
        )


def check_bits(bits: float) -> None:
    """The mean width of a weight. It is here so that a build can refuse one before any import."""
    if not (3 <= bits <= 8 or bits == 16):
        raise InputError(f"--bits: expected a number from 3 to 8, or 16; found {bits:g}.")


def read_size(size: int | str | None, bits: float | None) -> int | None:
    """The bytes of `--size`, which is a number of them or a text such as "700MB"."""
    if size is None:
        return None
    if bits is not None:
        raise InputError(
            "--size chooses the widths itself. Give it or a width, such as --bits, not both."
        )
    if isinstance(size, str):
        match = _SIZE.fullmatch(size.strip())
        count = float(match[1]) * _UNITS[match[2].lower()] if match else 0
    else:
        count = size
    if not 1 <= count < 2**63:
        raise InputError(f"--size: expected a size such as 700MB or 1.2GB, found {size!r}.")
    return round(count)
