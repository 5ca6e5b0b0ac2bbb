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
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    interrupted = False

    def note(number: int, frame: FrameType | None) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if interrupted:
            raise KeyboardInterrupt
