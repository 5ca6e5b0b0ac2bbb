"""`llm-coreml`: argument parsing and printing only."""

import re
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import llm_coreml
from bundle_spec import console
from bundle_spec.console import (
    BundleArgument,
    ComputeUnitsOption,
    EncodingOption,
    EngineOption,
    JsonOption,
)
from bundle_spec.internal import read_json, read_text
from coreml_model_kit.cli import chat as chatting, choose_input, commands
from llm_coreml.contract import DEFAULT_POSITIONS, OWN_TEXTS
from mlprogram import InputError

app = console.App(
    "A Llama-family chat model, as a Core ML bundle.", "coreml_model_kit", "llm_coreml"
)


@app.command()
def build(
    out: commands.OutOption,
    checkpoint: commands.CheckpointOption = None,
    stand_in: commands.StandInOption = False,
    adapter: chatting.AdapterOption = None,
    bits: Annotated[float, typer.Option(help="Mean bits for each weight: 4 to 8, or 16.")] = 8,
    calibration: Annotated[
        str,
        typer.Option(
            metavar="self|none|FILE", help="Text to fit the rounding to. self: the model writes it."
        ),
    ] = OWN_TEXTS,
    context: Annotated[
        list[str] | None,
        typer.Option(metavar="N,...", help="Context lengths, in tokens. [default: 512,2048]"),
    ] = None,
    prefill_length: Annotated[
        int | None, typer.Option(help="Prompt tokens in each call. [default: 64]")
    ] = None,
    separate: Annotated[
        bool, typer.Option("--separate", help="Write decode and prefill as separate packages.")
    ] = False,
    license_file: Annotated[
        Path | None, typer.Option(help="The licence's text, if the checkpoint lacks it.")
    ] = None,
    encoding: EncodingOption = None,
    cache_write: commands.CacheWriteOption = "slice",
    version: commands.VersionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Convert a checkpoint into a bundle."""
    commands.run_build(llm_coreml.build, **locals() | {"context": _parse_lengths(context)})


@app.command()
def verify(
    bundle: BundleArgument,
    checkpoint: commands.SourceOption = None,
    adapter: commands.SourceOption = None,
    text: Annotated[Path | None, typer.Option(metavar="FILE", help="Compare on this text.")] = None,
    positions: Annotated[
        int, typer.Option(help="Tokens to compare in each check.")
    ] = DEFAULT_POSITIONS,
    encoding: EncodingOption = None,
    record: commands.RecordOption = True,
    report: commands.ReportOption = None,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare the packages with transformers."""
    commands.run_verify(llm_coreml.verify, **locals())


@app.command()
def chat(
    bundle: BundleArgument,
    text: chatting.TextArgument = None,
    file: chatting.FileOption = None,
    system: chatting.SystemOption = None,
    messages: Annotated[Path | None, typer.Option(help="The conversation so far, as JSON.")] = None,
    tools: Annotated[Path | None, typer.Option(help="Functions that it may call, as JSON.")] = None,
    schema: Annotated[Path | None, typer.Option(help="A JSON schema for the answer.")] = None,
    think: Annotated[
        bool | None, typer.Option(help="Think before answering. Default: the model's.")
    ] = None,
    max_tokens: chatting.MaxTokensOption = None,
    temperature: chatting.TemperatureOption = None,
    top_k: chatting.TopKOption = None,
    top_p: chatting.TopPOption = None,
    repetition_penalty: chatting.PenaltyOption = None,
    stop: chatting.StopOption = None,
    seed: chatting.SeedOption = 0,
    encoding: EncodingOption = None,
    prefill: chatting.PrefillOption = "auto",
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Talk to the model, and stream its reply. Thoughts go to stderr."""
    turns = [{"role": "system", "content": system}] if system else []
    turns += _read_json(messages, list, encoding) or []
    reply = partial(
        llm_coreml.Pipeline(
            bundle, prefill=prefill, engine=engine, compute_units=compute_units
        ).chat,
        tools=_read_json(tools, list, encoding),
        schema=_read_json(schema, dict, encoding),
        thinking=think,
        on_thinking=None if as_json else partial(chatting.show, file=sys.stderr),
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        stop=stop or (),
        seed=seed,
    )
    if messages and text is None and file is None:
        chatting.answer(reply, turns, as_json=as_json)
        return
    is_typed = chatting.is_conversation(text, file)
    for said in chatting.typed_lines() if is_typed else [_read(choose_input(text, file), encoding)]:
        turns.append({"role": "user", "content": said})
        chatting.answer(reply, turns, as_json=as_json)


@app.command()
def evaluate(
    bundle: BundleArgument,
    file: Annotated[Path, typer.Argument(help="A text, or - for stdin.")],
    window: Annotated[
        int | None,
        typer.Option(min=2, help="Tokens read at a time. Default: the shortest context."),
    ] = None,
    limit: Annotated[int | None, typer.Option(min=2, help="Only the first tokens.")] = None,
    encoding: EncodingOption = None,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure perplexity on a text."""
    from llm_coreml.evaluate import evaluate

    pipeline = llm_coreml.Pipeline(bundle, engine=engine, compute_units=compute_units)
    result = evaluate(pipeline, _read(file, encoding), window=window, limit=limit)
    if as_json:
        console.print_json(result)
    else:
        commands.print_records([result])


@app.command()
def benchmark(
    bundle: BundleArgument,
    tokens: chatting.TokensOption = 16,
    runs: chatting.RunsOption = 3,
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure load time, memory, and tokens a second."""
    from llm_coreml.benchmark import benchmark

    chatting.print_benchmark(
        benchmark(bundle, tokens, runs, engine, compute_units), as_json=as_json
    )


def _parse_lengths(given: list[str] | None) -> list[int] | None:
    try:
        return [int(each) for each in ",".join(given).split(",")] if given else None
    except ValueError:
        raise InputError(f"--context: expected numbers like 512,2048; found {given}.") from None


def _read(given: str | Path, encoding: str | None) -> str:
    """A file's line ends and Unicode form are its editor's choice, and not its writer's."""
    from coreml_model_kit.runtime import compose

    if isinstance(given, str):
        return given
    return compose(re.sub(r"\r\n?", "\n", read_text(given, encoding=encoding)).rstrip("\n"))


def _read_json(path: Path | None, kind: type, encoding: str | None) -> Any:
    value = None if path is None else read_json(path, encoding=encoding)
    if path is not None and not isinstance(value, kind):
        raise InputError(f"{path}: expected a JSON {'list' if kind is list else 'object'}.")
    return value
