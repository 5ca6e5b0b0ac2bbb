"""Starts a program. It imports nothing until Ctrl-C is sure to print no traceback."""

import sys


def run_program(cli: str, arguments: list[str] | None) -> None:
    """Run the `app` of the module `cli`, by default on the process's arguments."""
    sys.unraisablehook = _interrupt_again
    try:
        import importlib

        from mlprogram.internal import keeping_interrupts

        # An extension that is interrupted while it loads raises some other error.
        with keeping_interrupts():
            importlib.import_module(cli).app(arguments)
    except KeyboardInterrupt:
        sys.exit(130)


def _interrupt_again(ignored: "sys.UnraisableHookArgs") -> None:
    """Python prints and drops a Ctrl-C that lands in a finalizer, and every import runs one."""
    if ignored.exc_type is KeyboardInterrupt:
        import signal
        import threading

        threading.Timer(0.01, signal.raise_signal, [signal.SIGINT]).start()
    else:
        sys.__unraisablehook__(ignored)
