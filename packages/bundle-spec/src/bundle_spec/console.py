"""The conventions of every command.

Exit 0: fine. Exit 1: a check failed. Exit 2: bad input or use. Results go to stdout, and notices
to stderr through `logging`. An error is one message, with no traceback.
"""

import dataclasses
import io
import json
import logging
import os
import sys
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, cast, get_args

import typer

import mlprogram
from bundle_spec.rules import is_blocking
from mlprogram import Finding


def parse_compute_units(text: str) -> dict[str, mlprogram.ComputeUnits]:
    """`cpuOnly`, or `prefill=cpuAndGPU,decode=cpuAndNeuralEngine`."""
    choice = {}
    for part in text.split(",") if text else ():
        role, _, units = part.strip().rpartition("=")
        if units not in (known := get_args(mlprogram.ComputeUnits)):
            raise mlprogram.InputError(
                f"--compute-units: expected one of {', '.join(known)}; found {units!r}."
            )
        choice[role or "*"] = cast(mlprogram.ComputeUnits, units)
    return choice


def parse_encoding(name: str) -> str:
    try:
        "a".encode(name)  # unlike a look-up, this refuses codecs such as base64
    except (LookupError, ValueError):
        raise mlprogram.InputError(
            f"--encoding: expected a name such as utf-8, cp1251 or shift_jis; found {name!r}."
        ) from None
    return name


BundleArgument = Annotated[
    str, typer.Argument(metavar="BUNDLE", help="A folder, or owner/name[@revision] on the Hub.")
]
EngineOption = Annotated[
    mlprogram.Engine, typer.Option(help="What runs the graphs. auto is Core ML on a Mac.")
]
ComputeUnitsOption = Annotated[
    Mapping[str, mlprogram.ComputeUnits] | None,
    typer.Option(
        parser=parse_compute_units,
        metavar="[ROLE=]UNITS,...",
        help=f"One of {', '.join(get_args(mlprogram.ComputeUnits))}, for all graphs or by role. "
        "Default: as bundle.json says.",
    ),
]
EncodingOption = Annotated[
    str | None,
    typer.Option(
        "--encoding",
        parser=parse_encoding,
        metavar="NAME",
        help="The encoding of the text files or stdin, such as cp1252. Default: detected.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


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
        handler = _Notices()
        for logger in self._loggers:
            logger.addHandler(handler)
            logger.setLevel(logging.INFO)
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):  # whatever the locale says
                stream.reconfigure(encoding="utf-8", errors="backslashreplace")
        try:
            try:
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


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a lost notice is no reason to lose a build
            print(printable(record.getMessage()), file=sys.stderr)


def printable(text: str) -> str:
    """Text from a file stays text: control characters are shown, not sent to the terminal."""
    return "".join(ascii(each)[1:-1] if _is_control(each) else each for each in text)


def _is_control(character: str) -> bool:
    return unicodedata.category(character) in ("Cc", "Cf", "Cs")


def print_json(result: Any, *, indent: int | None = 2) -> None:
    """Print dataclasses, and anything that JSON can hold. What is not finite becomes null."""
    plain = json.loads(
        json.dumps(result, default=dataclasses.asdict), parse_constant=lambda _: None
    )
    text = json.dumps(plain, indent=indent, ensure_ascii=False)
    escaped = (json.dumps(c)[1:-1] if c > "~" and _is_control(c) else c for c in text)
    print("".join(escaped))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns that are never wrapped or cut, so that they survive a pipe."""
    from rich.cells import cell_len

    table = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = (
            cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)
        )
        print("  ".join(cells).rstrip())


def print_findings(findings: Iterable[Finding]) -> None:
    for finding in findings:
        repeats = f" ({finding.count} times)" if finding.count > 1 else ""
        label = "waived" if finding.waived else finding.severity
        print(printable(f"{label} [{finding.rule}] {finding.where}: {finding.message}{repeats}"))
        for field in ("layer", "expected", "found", "cure", "source", "waived"):
            if (text := getattr(finding, field)) is not None:
                print(f"    {field}: {printable(text)}")


def has_errors(findings: Iterable[Finding]) -> bool:
    return any(map(is_blocking, findings))


def finish(passed: bool) -> None:
    """Exit 1 if a check failed."""
    if not passed:
        raise typer.Exit(1)
