"""The conventions of every command.

Exit 0: fine. Exit 1: a check failed. Exit 2: bad input or use. Results go to stdout, and notices
to stderr through `logging`. An error is one message, with no traceback.
"""

import io
import logging
import os
import sys
from contextlib import suppress
from typing import Annotated, Any

import typer

import mlprogram
from bundle_spec.console.output import printable
from bundle_spec.progress import drawing_bars


class App(typer.Typer):
    """A command group that keeps the conventions.

    `modules` are those whose notices are shown. The last is the program's own, for `--version`.
    """

    def __init__(self, help: str, *modules: str) -> None:
        super().__init__(
            help=help,
            add_completion=False,
            no_args_is_help=True,
            pretty_exceptions_enable=False,
            rich_markup_mode=None,
        )
        modules = ("mlprogram", "bundle_spec", *modules)
        self._loggers = [logging.getLogger(name) for name in modules]

        def show_version(is_asked: bool) -> None:
            if is_asked:
                print(_program_and_version(modules[-1]))
                raise typer.Exit

        option = typer.Option(
            "--version", callback=show_version, is_eager=True, help="Show the version and exit."
        )

        @self.callback()
        def group(version: Annotated[bool, option] = False) -> None:
            pass

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
            if getattr(sys, name) is None:  # closed by the caller, as with `>&-`
                setattr(sys, name, open(os.devnull, mode))  # noqa: PTH123, SIM115
        handler = _NoticeHandler()
        for logger in self._loggers:
            logger.addHandler(handler)
            logger.setLevel(logging.INFO)
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):  # whatever the locale says
                stream.reconfigure(encoding="utf-8", errors="backslashreplace")
        try:
            try:
                with drawing_bars():
                    return super().__call__(*args, **kwargs)
            except SystemExit as stop:
                if isinstance(stop.__context__, BrokenPipeError):  # Typer would make it exit 1
                    raise stop.__context__ from None
                raise
            finally:
                sys.stdout.flush()
        except BrokenPipeError:
            sys.exit(141)
        except (mlprogram.Error, OSError, MemoryError) as error:
            with suppress(OSError):
                print(f"error: {printable(str(error) or 'out of memory')}", file=sys.stderr)
            sys.exit(2)
        finally:
            for logger in self._loggers:
                logger.removeHandler(handler)
            _drop_unwritable_output()


def _program_and_version(module: str) -> str:
    from importlib import metadata  # too slow for --help

    package = metadata.distribution(module)
    programs = package.entry_points.select(group="console_scripts").names
    return f"{min(programs, default=package.name)} {package.version}"


def _drop_unwritable_output() -> None:
    """Python would try it again at exit, print that failure, and change the exit code."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a lost notice is no reason to lose a build
            print(printable(record.getMessage()), file=sys.stderr)
