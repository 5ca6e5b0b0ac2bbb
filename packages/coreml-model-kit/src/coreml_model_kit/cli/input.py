"""Where a command's text comes from: its argument, `--file` or stdin."""

import logging
import os
from pathlib import Path

from mlprogram import InputError

_log = logging.getLogger(__name__)


def choose_input(text: str | None, file: Path | None) -> str | Path:
    """The text itself, or else the file to read, which is "-" for stdin."""
    if text is not None and file is not None:
        raise InputError("Give a text or --file, not both.")
    if text is None or text == "-":
        return file or Path("-")
    if "." in text and os.path.isfile(text):  # noqa: PTH113  (pathlib's raises for a long text)
        _log.warning("Taking %s as the text itself. To read that file, use --file.", text)
    return text
