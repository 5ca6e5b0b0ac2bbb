"""Defaults that the jobs share with the command lines, which import a job only to run it."""

from mlprogram import InputError

FIRST_VERSION = "1.0.0"
DEFAULT_WHISPER = "openai/whisper-tiny"
COMPRESSION_RECORD = "compression.json"


def check_bits(bits: float) -> None:
    """The mean width of a weight. It is here so that a build can refuse one before any import."""
    if not (4 <= bits <= 8 or bits == 16):
        raise InputError(f"--bits: expected a number from 4 to 8, or 16; found {bits:g}.")
