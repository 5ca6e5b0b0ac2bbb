"""The options, the conversation and the printing that the language models' commands share."""

import logging
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from bundle_spec import console
from coreml_model_kit.cli.commands import print_result
from coreml_model_kit.llm_names import Prefill

if TYPE_CHECKING:
    from coreml_model_kit.jobs.llm.benchmark import Benchmark
    from coreml_model_kit.runtime.llm.generate import Reply

AdapterOption = Annotated[
    str | None,
    typer.Option(metavar="DIR_OR_HUB_ID", help="A LoRA adapter to merge, in PEFT's format."),
]
TextArgument = Annotated[
    str | None, typer.Argument(help="Default: --file, stdin, or a conversation in a terminal.")
]
FileOption = Annotated[Path | None, typer.Option(help="Read the text from this file.")]
SystemOption = Annotated[str | None, typer.Option(help="A system message.")]
MaxTokensOption = Annotated[int | None, typer.Option(help="Default: what the context holds.")]
TemperatureOption = Annotated[
    float | None, typer.Option(help="0 always takes the likeliest token.")
]
TopKOption = Annotated[int | None, typer.Option(help="0 keeps every token.")]
TopPOption = Annotated[
    float | None, typer.Option(help="1 keeps all. Sampling defaults are the model's.")
]
PenaltyOption = Annotated[float | None, typer.Option(help="Above 1, a repeat is less likely.")]
StopOption = Annotated[list[str] | None, typer.Option(help="End the reply here. May be repeated.")]
SeedOption = Annotated[int, typer.Option(help="The same seed gives the same reply.")]
PrefillOption = Annotated[
    Prefill, typer.Option(help="Read the prompt in blocks of tokens. auto: if it is long.")
]
TokensOption = Annotated[int, typer.Option(min=1, help="Tokens to generate and time.")]
RunsOption = Annotated[int, typer.Option(min=1, help="Prefill blocks to time.")]

_CONTROL = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f]")
_log = logging.getLogger(__name__)


def is_conversation(text: str | None, file: Path | None) -> bool:
    return text is None and file is None and sys.stdin.isatty()


def typed_lines() -> Iterator[str]:
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def answer(chat: Callable[..., "Reply"], messages: list[Any], *, as_json: bool) -> None:
    """Print the model's turn as it comes, and add it to `messages`."""
    reply = chat(messages, on_text=None if as_json else show)
    messages.append(reply.message)
    if as_json:
        console.print_json(reply, indent=None)
    else:
        print(end="\n" * bool(reply.text or "tool_calls" not in reply.message))
        for call in reply.message.get("tool_calls", ()):
            console.print_json(call["function"], indent=None)
    if reply.stop_reason in ("length", "context"):
        _log.warning("The reply was cut short (%s).", reply.stop_reason)


def show(piece: str, file: TextIO | None = None) -> None:
    """The model's text stays text: it cannot send the terminal a command."""
    print(
        _CONTROL.sub(lambda found: console.printable(found[0]), piece),
        end="",
        file=file,
        flush=True,
    )


def print_benchmark(result: "Benchmark", *, as_json: bool) -> None:
    print_result(result, [result.timings], result.machine, as_json=as_json)
