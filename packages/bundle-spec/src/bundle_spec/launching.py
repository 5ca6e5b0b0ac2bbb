"""Starts a program. It imports nothing until Ctrl-C is sure to print no traceback."""

import sys


def launch(cli: str, arguments: list[str] | None) -> None:
    """Run the `app` of the module `cli`, by default on the process's arguments."""
    try:
        import importlib

        from mlprogram.toolchain import keeping_interrupts

        # An extension that is interrupted while it loads raises some other error.
        with keeping_interrupts():
            importlib.import_module(cli).app(arguments)
    except KeyboardInterrupt:
        sys.exit(130)
