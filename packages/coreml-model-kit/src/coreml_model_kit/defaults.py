"""Defaults that the jobs share with the command lines, which import a job only to run it."""

import logging
from typing import Literal, get_args

from mlprogram import InputError

DEFAULT_WHISPER = "openai/whisper-tiny"
COMPRESSION_RECORD = "compression.json"
OWN_TEXTS, NO_CALIBRATION = "self", "none"  # what `--calibration` takes, besides a file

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
    if not (4 <= bits <= 8 or bits == 16):
        raise InputError(f"--bits: expected a number from 4 to 8, or 16; found {bits:g}.")
