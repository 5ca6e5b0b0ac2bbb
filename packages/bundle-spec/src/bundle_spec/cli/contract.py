"""Commands about a bundle's contract."""

import logging
from typing import Annotated

import typer

import bundle_spec
from bundle_spec import console
from bundle_spec.console import BundleArgument, JsonOption
from bundle_spec.spec.manifest import MANIFEST

commands = typer.Typer()
_log = logging.getLogger(__name__)

TargetArgument = Annotated[
    str,
    typer.Argument(
        metavar="BUNDLE",
        help="A folder, owner/name[@revision] on the Hub, or a single .mlpackage or .mlmodelc.",
    ),
]


@commands.command()
def validate(
    bundle: BundleArgument,
    quick: Annotated[bool, typer.Option("--quick", help="Skip the hashes.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Check a bundle against its bundle.json."""
    findings = bundle_spec.validate(bundle, quick=quick)
    valid = not console.has_errors(findings)
    if as_json:
        console.print_json({"valid": valid, "findings": findings})
    else:
        console.print_findings(findings)
        verdict = "valid" if valid else "not valid"
        if valid and any(finding.rule == "manifest-missing" for finding in findings):
            verdict = f"no fault found, but there is no {MANIFEST} to check against"
        print(console.printable(f"{bundle}: {verdict}{' (hashes skipped)' if quick else ''}"))
    console.finish(valid)


@commands.command()
def init(
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="A folder of Core ML models.")],
    name: Annotated[
        str | None, typer.Option(help="Default: unchanged, or the folder's name.")
    ] = None,
    version: Annotated[str | None, typer.Option(help="Default: unchanged, or 0.1.0.")] = None,
    license: Annotated[str | None, typer.Option(metavar="ID", help="Such as Apache-2.0.")] = None,
    add: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Publish this though it looks private. May be repeated."),
    ] = None,
    description: Annotated[
        str | None, typer.Option(metavar="TEXT", help="What the model does, for its card.")
    ] = None,
    base_model: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="The Hub model that it was made from.")
    ] = None,
    task: Annotated[
        str | None, typer.Option(metavar="TAG", help="The Hub's, such as image-classification.")
    ] = None,
    language: Annotated[
        list[str] | None, typer.Option(metavar="CODE", help="Such as en. May be repeated.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Write a folder's bundle.json, or update it after an edit.

    --description, --base-model, --task and --language are for a model that no `build` wrote.
    """
    manifest = bundle_spec.init(
        folder,
        name=name,
        version=version,
        license=license,
        add=add or (),
        description=description,
        base_model=base_model,
        task=task,
        languages=language or (),
    )
    if as_json:
        console.print_json(manifest)
        return
    counts = f"files: {len(manifest['files'])}, graphs: {len(manifest['graphs'])}"
    print(console.printable(f"{folder}: {manifest['name']} {manifest['version']} ({counts})"))
    _log.info("Declare in %s what cannot be measured, such as compute units.", MANIFEST)


@commands.command()
def inspect(
    bundle: TargetArgument,
    cost: Annotated[
        bool, typer.Option("--cost", help="Count each function's bytes, multiply-adds and ops.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Print the inputs, outputs and files that an app must know."""
    from bundle_spec.cli.inspect import print_bundle

    print_bundle(bundle, cost=cost, as_json=as_json)


@commands.command()
def diff(
    old: Annotated[
        str, typer.Argument(metavar="OLD", help="The bundle or model that the app knows.")
    ],
    new: Annotated[str, typer.Argument(metavar="NEW", help="The one that would replace it.")],
    as_json: JsonOption = False,
) -> None:
    """Say whether an app written for OLD works with NEW."""
    result = bundle_spec.diff(old, new)
    if as_json:
        console.print_json(result)
    else:
        console.print_findings(result.findings)
        verdict = "still works" if result.compatible else "would break"
        print(console.printable(f"An app written for {old} {verdict} with {new}."))
        print(f"To download again: {result.download_bytes:,} bytes")
        for variant, size in result.variant_download_bytes.items():
            print(console.printable(f"  variant {variant}: {size:,} bytes"))
    console.finish(result.compatible)
