"""`gemma-ru-coreml`: argument parsing and printing only."""

import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import gemma_ru_coreml
from bundle_spec import console
from bundle_spec.console import (
    BundleArgument,
    ComputeUnitsOption,
    EncodingOption,
    EngineOption,
    JsonOption,
)
from coreml_model_kit.cli import chat as chatting, choose_input, commands
from coreml_model_kit.defaults import OWN_TEXTS
from coreml_model_kit.llm_names import Prefill
from gemma_ru_coreml import contract
from gemma_ru_coreml.contract import Compression, Flagger, HeadWeights, PrefillChunks, Schedule
from mlprogram import InputError

if TYPE_CHECKING:
    from gemma_ru_coreml import Proofreading
    from gemma_ru_coreml.runtime.document import Document

app = console.App(
    "Gemma 4 as a Russian proofreader, as a Core ML bundle.", "coreml_model_kit", "gemma_ru_coreml"
)

TextArgument = Annotated[str | None, typer.Argument(help="Default: --file, or else stdin.")]
FlaggerOption = Annotated[
    Flagger,
    typer.Option(help="Which words may change. oracle: exactly those that need correcting."),
]
_MOST_NOTICES = 10
_log = logging.getLogger(__name__)


@app.command()
def build(
    out: commands.OutOption,
    adapter: chatting.AdapterOption = None,
    prompt_file: Annotated[
        Path | None, typer.Option(help="The instruction, with {text} where the sentence goes.")
    ] = None,
    vocab_size: Annotated[
        str | None,
        typer.Option(
            metavar="N|full", help=f"Tokens to keep. [default: {contract.DEFAULT_VOCAB_SIZE}]"
        ),
    ] = None,
    corpus: Annotated[Path | None, typer.Option(help="Prefer the tokens of this text.")] = None,
    encoding: EncodingOption = None,
    keep_ids: Annotated[
        Path | None, typer.Option(help="Keep the tokens of this bundle or new2old.npy.")
    ] = None,
    context: Annotated[
        int, typer.Option(help="Tokens of prompt and answer together.")
    ] = contract.DEFAULT_CONTEXT,
    prefill_length: Annotated[
        int | None,
        typer.Option(
            help=f"Tokens in a prefill call. [default: {contract.DEFAULT_PREFILL_LENGTH}]"
        ),
    ] = None,
    prefill_chunks: Annotated[
        PrefillChunks, typer.Option(help="stateful: leave out prefill packages with no cache.")
    ] = "all",
    wide: Annotated[
        bool, typer.Option(help="Add the packages that take 16 tokens a call, with guesses.")
    ] = True,
    compression: Annotated[
        Compression, typer.Option(help="none: fp16 weights and tables, too large for a phone.")
    ] = "pal8",
    bits: Annotated[
        float | None,
        typer.Option(help="Mean bits for each weight, calibrated: 3 to 8, or 16. Default: pal8."),
    ] = None,
    size: chatting.SizeOption = None,
    calibration: chatting.CalibrationOption = OWN_TEXTS,
    head: Annotated[
        HeadWeights | None, typer.Option(help="Default: int4; int8 with --bits; fp16 at 16 bits.")
    ] = None,
    checkpoint: commands.CheckpointOption = None,
    stand_in: commands.StandInOption = False,
    cache_write: commands.CacheWriteOption = "slice",
    version: commands.VersionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Convert a checkpoint into a bundle."""
    bundle = gemma_ru_coreml.build(
        out,
        adapter=adapter,
        prompt_file=prompt_file,
        vocab_size=_parse_size(vocab_size),
        corpus=corpus,
        encoding=encoding,
        keep_ids=keep_ids,
        context=context,
        prefill_length=prefill_length,
        prefill_chunks=prefill_chunks,
        wide=wide,
        compression=compression,
        bits=bits,
        size=size,
        calibration=calibration,
        head=head,
        checkpoint=checkpoint,
        stand_in=stand_in,
        cache_write=cache_write,
        version=version,
    )
    commands.print_build(bundle, as_json=as_json)


chatting.add_verify(app, gemma_ru_coreml, contract.DEFAULT_POSITIONS)


@app.command()
def proofread(
    bundle: BundleArgument,
    text: TextArgument = None,
    file: chatting.FileOption = None,
    flag: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WORD|START:END",
            help="A word that may change. May be repeated. Default: those a dictionary lacks.",
        ),
    ] = None,
    flags_file: Annotated[
        Path | None, typer.Option(help="Flags, one on each line or as a JSON list.")
    ] = None,
    diff: Annotated[bool, typer.Option("--diff", help="Print a unified diff.")] = False,
    encoding: EncodingOption = None,
    prefill: chatting.PrefillOption = "auto",
    rows: chatting.RowsOption = "auto",
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Correct the flagged words. Every other byte comes back as it was."""
    from gemma_ru_coreml.runtime.diff import unified_diff
    from gemma_ru_coreml.runtime.flags import parse_flag, read_flags

    if diff and as_json:
        raise InputError("Give --diff or --json, not both.")
    pipeline = _open(bundle, prefill, rows, engine, compute_units)
    document = _read(text, file, encoding)
    if not document.text.strip():
        _log.warning("The text is empty, so there is nothing to proofread.")
    flags = [
        *map(parse_flag, flag or ()),
        *(read_flags(flags_file, encoding) if flags_file else ()),
    ]
    result = pipeline.proofread(document.text, flags=flags if flag or flags_file else None)
    if as_json:
        console.print_json(result)
        return
    _give_notices(document.text, result)
    if diff:
        sys.stdout.writelines(unified_diff(document.text, result.text, str(file or "text")))
    elif text not in (None, "-"):
        print(result.text)
    elif sys.stdout.isatty():
        print(result.text, end="")
    else:
        sys.stdout.buffer.write(document.encode(result.text))


chatting.add_chat(app, gemma_ru_coreml, contract.LEGACY_ENCODINGS)


@app.command()
def evaluate(
    bundle: BundleArgument,
    sources: Annotated[Path, typer.Argument(help="Sentences as typed, one on each line.")],
    corrections: Annotated[Path, typer.Argument(help="The same lines, corrected.")],
    flagger: FlaggerOption = "dictionary",
    limit: Annotated[int | None, typer.Option(min=1, help="Only the first lines.")] = None,
    encoding: EncodingOption = None,
    prefill: chatting.PrefillOption = "auto",
    rows: chatting.RowsOption = "auto",
    engine: EngineOption = "auto",
    compute_units: ComputeUnitsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure word-level precision, recall and F1."""
    from gemma_ru_coreml.evaluate import evaluate

    pipeline = _open(bundle, prefill, rows, engine, compute_units)
    result = evaluate(
        pipeline, sources, corrections, flagger=flagger, limit=limit, encoding=encoding
    )
    commands.print_result(result, [result], as_json=as_json)


@app.command()
def train(
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the adapter.")],
    sources: Annotated[
        Path | None, typer.Argument(help="Sentences as typed, one on each line.")
    ] = None,
    corrections: Annotated[Path | None, typer.Argument(help="The same lines, corrected.")] = None,
    clean: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Correct Russian text, to make more pairs from."),
    ] = None,
    prompt_file: Annotated[
        Path | None, typer.Option(help="The instruction, with {text} where the sentence goes.")
    ] = None,
    held_out: Annotated[
        int | None,
        typer.Option(help="Pairs to score on, and not train on. [default: a tenth, up to 200]"),
    ] = None,
    flagger: FlaggerOption = "dictionary",
    rank: Annotated[int, typer.Option(min=1, help="The adapter's rank.")] = Schedule.rank,
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the pairs.")] = Schedule.epochs,
    batch: Annotated[int, typer.Option(min=1, help="Pairs in a step.")] = Schedule.batch,
    learning_rate: Annotated[float, typer.Option(help="At its peak.")] = Schedule.learning_rate,
    seed: Annotated[
        int, typer.Option(min=0, help="For the typos, the held-out pairs and the training.")
    ] = Schedule.seed,
    encoding: EncodingOption = None,
    checkpoint: commands.CheckpointOption = None,
    stand_in: Annotated[
        bool, typer.Option("--stand-in", help="Train a toy checkpoint, with no download.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Train a proofreading adapter, and score the model before and after."""
    from gemma_ru_coreml.train import train

    schedule = Schedule(
        rank=rank, epochs=epochs, batch=batch, learning_rate=learning_rate, seed=seed
    )
    result = train(
        out=out,
        sources=sources,
        corrections=corrections,
        clean=clean,
        prompt_file=prompt_file,
        held_out=held_out,
        flagger=flagger,
        schedule=schedule,
        encoding=encoding,
        checkpoint=checkpoint,
        stand_in=stand_in,
    )
    if as_json:
        console.print_json(result)
        return
    if result.before and result.after:
        commands.print_records([result.before, result.after], ["before", "after"])
    print(f"{result.adapter}: an adapter trained on {result.trained_pairs:,} pairs")


chatting.add_benchmark(app, gemma_ru_coreml)


def _open(
    bundle: str,
    prefill: Prefill,
    rows: str,
    engine: EngineOption,
    compute_units: ComputeUnitsOption,
) -> "gemma_ru_coreml.Pipeline":
    return gemma_ru_coreml.Pipeline(
        bundle,
        prefill=prefill,
        rows=chatting.parse_rows(rows),
        engine=engine,
        compute_units=compute_units,
    )


def _parse_size(text: str | None) -> int | Literal["full"] | None:
    if text is None:
        return None
    try:
        return "full" if text == "full" else int(text)
    except ValueError as error:
        raise InputError(f"--vocab-size: expected a number or full, found {text!r}.") from error


def _read(text: str | None, file: Path | None, encoding: str | None) -> "Document":
    from gemma_ru_coreml.runtime.document import Document, read_document

    given = choose_input(text, file)
    return Document(given) if isinstance(given, str) else read_document(given, encoding)


def _give_notices(text: str, result: "Proofreading") -> None:
    from gemma_ru_coreml.runtime.proofreader import line_of

    for start, _ in result.skipped[:_MOST_NOTICES]:
        _log.warning(
            "Line %d: not corrected, as the model's answer did not match it.", line_of(text, start)
        )
    for edit in result.dropped[:_MOST_NOTICES]:
        line = line_of(text, edit.start)
        _log.info("Line %d: dropped the edit «%s» → «%s».", line, edit.original, edit.replacement)
    if max(len(result.skipped), len(result.dropped)) > _MOST_NOTICES:
        _log.info("There are more of these. --json lists them all.")
