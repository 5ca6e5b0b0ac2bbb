"""coremltools itself, for the few jobs that need more than its protobuf classes."""

import importlib
import logging
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, ModuleType


def import_coremltools() -> ModuleType:
    """Import coremltools without its warnings about libraries and versions that we do not use."""
    logging.getLogger("coremltools").setLevel(logging.ERROR)
    with warnings.catch_warnings(), keeping_interrupts():
        warnings.simplefilter("ignore")
        return importlib.import_module("coremltools")


@contextmanager
def keeping_interrupts() -> Iterator[None]:
    """coremltools' bare `except` clauses swallow Ctrl-C. This raises it again at the end."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or not callable(previous := signal.getsignal(signal.SIGINT)):
        yield
        return
    interrupted = False

    def note(number: int, frame: FrameType | None) -> None:
        nonlocal interrupted
        try:
            previous(number, frame)
        except KeyboardInterrupt:
            interrupted = True
            raise

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if interrupted:
            raise KeyboardInterrupt
