"""The commands and options that the language models share."""

import logging
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from bundle_spec import console
from bundle_spec.console import (
    BundleArgument,
    ComputeUnitsOption,
    EncodingOption,
    EngineOption,
    JsonOption,
)
from bundle_spec.strict_json import read_json
from coreml_model_kit.cli import commands
from coreml_model_kit.cli.commands import choose_input
from coreml_model_kit.llm_names import Prefill, Rows
from mlprogram import InputError

if TYPE_CHECKING:
    from coreml_model_kit.runtime.llm.generate import Reply

AdapterOption = Annotated[
    str | None,
    typer.Option(metavar="DIR_OR_HUB_ID", help="A LoRA adapter to merge, in PEFT's format."),
]
SizeOption = Annotated[
    str | None,
    typer.Option(metavar="700MB", help="In place of --bits: the best bundle that fits this size."),
]
CalibrationOption = Annotated[
    str,
    typer.Option(
        metavar="self|none|FILE", help="Text to fit the rounding to. self: the model writes it."
    ),
]
FileOption = Annotated[Path | None, typer.Option(help="Read the text from this file.")]
RowsOption = Annotated[
    str,
    typer.Option(
        metavar="auto|N", help="Tokens in a call, with guesses. 1: no guesses. 16: as on a device."
    ),
]
PrefillOption = Annotated[
    Prefill, typer.Option(help="Read the prompt in blocks of tokens. auto: if it is long.")
]

_CONTROL = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f]")
_log = logging.getLogger(__name__)


def parse_rows(given: str) -> Rows:
    if given == "auto":
        return "auto"
    if not given.isdecimal():
        raise InputError(f"--rows: expected auto or a number, found {given!r}.")
    return int(given)


def add_chat(app: typer.Typer, package: ModuleType, likely_encodings: Sequence[str] = ()) -> None:
    """`package` is the model's, which imports its `Pipeline` only when that is asked for."""

    @app.command()
    def chat(
        bundle: BundleArgument,
        text: Annotated[
            str | None,
            typer.Argument(help="Default: --file, stdin, or a conversation in a terminal."),
        ] = None,
        file: FileOption = None,
        system: Annotated[str | None, typer.Option(help="A system message.")] = None,
        messages: Annotated[
            Path | None, typer.Option(help="The conversation so far, as JSON.")
        ] = None,
        tools: Annotated[
            Path | None, typer.Option(help="Functions that it may call, as JSON.")
        ] = None,
        schema: Annotated[Path | None, typer.Option(help="A JSON schema for the answer.")] = None,
        think: Annotated[
            bool | None, typer.Option(help="Think before answering. Default: the model's.")
        ] = None,
        max_tokens: Annotated[
            int | None, typer.Option(help="Default: what the context holds.")
        ] = None,
        temperature: Annotated[
            float | None, typer.Option(help="0 always takes the likeliest token.")
        ] = None,
        top_k: Annotated[int | None, typer.Option(help="0 keeps every token.")] = None,
        top_p: Annotated[
            float | None, typer.Option(help="1 keeps all. Sampling defaults are the model's.")
        ] = None,
        repetition_penalty: Annotated[
            float | None, typer.Option(help="Above 1, a repeat is less likely.")
        ] = None,
        stop: Annotated[
            list[str] | None, typer.Option(help="End the reply here. May be repeated.")
        ] = None,
        seed: Annotated[int, typer.Option(help="The same seed gives the same reply.")] = 0,
        encoding: EncodingOption = None,
        prefill: PrefillOption = "auto",
        rows: RowsOption = "auto",
        engine: EngineOption = "auto",
        compute_units: ComputeUnitsOption = None,
        as_json: JsonOption = False,
    ) -> None:
        """Talk to the model, and stream its reply. Thoughts go to stderr."""
        turns = [{"role": "system", "content": system}] if system else []
        turns = _composed(turns + (_read_json(messages, list, encoding) or []))
        reply = partial(
            package.Pipeline(
                bundle,
                prefill=prefill,
                rows=parse_rows(rows),
                engine=engine,
                compute_units=compute_units,
            ).chat,
            tools=_read_json(tools, list, encoding),
            schema=_read_json(schema, dict, encoding),
            thinking=think,
            on_thinking=None if as_json else partial(_show, file=sys.stderr),
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            repetition_penalty=repetition_penalty,
            stop=stop or (),
            seed=seed,
        )
        if messages and text is None and file is None:
            _answer(reply, turns, as_json=as_json)
            return
        for said in _user_turns(text, file, encoding, likely_encodings):
            turns.append(_composed({"role": "user", "content": said}))
            _answer(reply, turns, as_json=as_json)


def _user_turns(
    text: str | None, file: Path | None, encoding: str | None, likely: Sequence[str]
) -> Iterator[str]:
    """The one that was given, or each line that is typed in a terminal."""
    from coreml_model_kit.runtime.text.plain_text import read_prose

    if text is not None or file is not None or not _is_typed():
        given = choose_input(text, file)
        yield given if isinstance(given, str) else read_prose(given, encoding, likely)
        return
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _composed(value: Any) -> Any:
    """Messages with their text in NFC, as it is typed. Text from a Mac or a PDF may be in NFD."""
    from coreml_model_kit.runtime.text.plain_text import compose

    if isinstance(value, list):
        return list(map(_composed, value))
    if isinstance(value, dict):
        return value | {key: _composed(value[key]) for key in value.keys() & {"content", "text"}}
    return compose(value) if isinstance(value, str) else value


def _is_typed() -> bool:
    return sys.stdin.isatty()


def _answer(chat: Callable[..., "Reply"], messages: list[Any], *, as_json: bool) -> None:
    """Print the model's turn as it comes, and add it to `messages`."""
    reply = chat(messages, on_text=None if as_json else _show)
    messages.append(reply.message)
    if as_json:
        console.print_json(reply, indent=None)
    else:
        if reply.text or "tool_calls" not in reply.message:
            print()
        for call in reply.message.get("tool_calls", ()):
            console.print_json(call["function"], indent=None)
    if reply.stop_reason in ("length", "context"):
        _log.warning("The reply was cut short (%s).", reply.stop_reason)


def _show(piece: str, file: TextIO | None = None) -> None:
    """The model's text stays text: it cannot send the terminal a command."""
    print(
        _CONTROL.sub(lambda found: console.printable(found[0]), piece),
        end="",
        file=file,
        flush=True,
    )


def _read_json(path: Path | None, kind: type, encoding: str | None) -> Any:
    value = None if path is None else read_json(path, encoding=encoding)
    if path is not None and not isinstance(value, kind):
        raise InputError(f"{path}: expected a JSON {'list' if kind is list else 'object'}.")
    return value


def add_verify(app: typer.Typer, package: ModuleType, default_positions: int) -> None:
    @app.command()
    def verify(
        bundle: BundleArgument,
        checkpoint: commands.SourceOption = None,
        adapter: commands.SourceOption = None,
        text: Annotated[
            Path | None, typer.Option(metavar="FILE", help="Compare on this text.")
        ] = None,
        positions: Annotated[
            int, typer.Option(help="Tokens to compare in each check.")
        ] = default_positions,
        encoding: EncodingOption = None,
        record: commands.RecordOption = True,
        report: commands.ReportOption = None,
        engine: EngineOption = "auto",
        compute_units: ComputeUnitsOption = None,
        as_json: JsonOption = False,
    ) -> None:
        """Compare the packages with transformers."""
        result = package.verify(
            bundle,
            checkpoint=checkpoint,
            adapter=adapter,
            text=text,
            positions=positions,
            encoding=encoding,
            record=record,
            report=report,
            engine=engine,
            compute_units=compute_units,
        )
        commands.print_verification(result, as_json=as_json)


def add_benchmark(app: typer.Typer, package: ModuleType) -> None:
    @app.command()
    def benchmark(
        bundle: BundleArgument,
        tokens: Annotated[int, typer.Option(min=1, help="Tokens to generate and time.")] = 16,
        runs: Annotated[int, typer.Option(min=1, help="Prefill blocks to time.")] = 3,
        engine: EngineOption = "auto",
        compute_units: ComputeUnitsOption = None,
        as_json: JsonOption = False,
    ) -> None:
        """Measure load time, memory, and tokens a second."""
        from coreml_model_kit.jobs.llm.benchmark import benchmark_chat

        open_chat = partial(package.Pipeline, bundle, engine=engine, compute_units=compute_units)
        result = benchmark_chat(open_chat, tokens, runs)
        commands.print_result(result, [result.timings], result.machine, as_json=as_json)
