"""The `coreml-serve` command."""

from pathlib import Path
from typing import Annotated

import typer

from bundle_spec import console
from coreml_model_kit.cli.chat import RowsOption, parse_rows
from coreml_serve import durations
from coreml_serve.access import Access
from mlprogram import ComputeUnits, InputError

_HELP = "Serve bundles to Ollama, OpenAI, Anthropic and LanguageTool clients."

app = console.App(_HELP, "coreml_serve")
app.registered_callback = None  # so that it is one command, not a group


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print("coreml-serve", version("coreml-serve"))
        raise typer.Exit


@app.command(help=_HELP, no_args_is_help=True)
def serve(
    bundles: Annotated[
        list[str],
        typer.Argument(
            metavar="[NAME=]BUNDLE...",
            help="A folder, or owner/name[@revision] on the Hub. NAME is what clients call it.",
        ),
    ],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 11434,
    rows: RowsOption = "auto",
    engine: console.EngineOption = "auto",
    compute_units: console.ComputeUnitsOption = None,
    second_worker: Annotated[
        ComputeUnits | None,
        typer.Option(metavar="UNITS", help="Give a busy model a second process, as on cpuAndGPU."),
    ] = None,
    voice: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=FILE", help="Another voice for speech. May be repeated."),
    ] = None,
    keep_alive: Annotated[
        str, typer.Option(metavar="DURATION", help="How long an idle model stays. -1 is for ever.")
    ] = "5m",
    max_loaded: Annotated[int, typer.Option(min=1, help="Models in memory at once.")] = 3,
    max_queue: Annotated[int, typer.Option(min=1, help="Requests waiting for each model.")] = 64,
    api_key: Annotated[
        str | None,
        typer.Option(envvar="COREML_SERVE_API_KEY", help="The key that clients must send."),
    ] = None,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Listen beyond loopback with no key.")
    ] = False,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="A web origin that may call. May be repeated."),
    ] = None,
    allow_pull: Annotated[
        bool, typer.Option("--allow-pull", help="Let clients add bundles from the Hub.")
    ] = False,
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_show_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    access = Access(api_key, allow_origin or ())
    access.require_safe(host, is_waived=no_auth)
    if (seconds := durations.seconds(keep_alive)) is None:
        raise InputError(f"--keep-alive: expected {durations.EXPECTED}; found {keep_alive!r}.")

    import asyncio

    from coreml_serve import server
    from coreml_serve.core.catalog import Catalog
    from coreml_serve.core.pool import Pool
    from coreml_serve.protocols.exchange import Service

    service = Service(
        catalog=Catalog(
            engine, compute_units or {}, dict(map(_voice, voice or ())), parse_rows(rows)
        ),
        pool=Pool(
            max_loaded=max_loaded,
            max_queue=max_queue,
            keep_alive=seconds,
            second_worker=second_worker,
        ),
        allow_pull=allow_pull,
    )
    with server.listen(host, port) as listener:
        asyncio.run(server.serve(listener, bundles, service, access))


def _voice(argument: str) -> tuple[str, Path]:
    from bundle_spec.paths import user_path

    name, _, file = argument.partition("=")
    if not name or not user_path(file).is_file():
        raise InputError(f"--voice: expected NAME=FILE, with a file that exists; found {argument}.")
    return name, user_path(file).absolute()
