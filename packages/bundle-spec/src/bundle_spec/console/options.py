"""The arguments and options that every program spells alike."""

from collections.abc import Mapping
from typing import Annotated, cast, get_args

import typer

import mlprogram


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
        help="The encoding of the text files or stdin, such as cp1252. Default: Unicode.",
    ),
]

JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
