"""Commands about a bundle's contract."""

import typer

from bundle_spec import console, validation
from bundle_spec.console import BundleArgument, JsonOption

commands = typer.Typer()


@commands.command()
def validate(bundle: BundleArgument, as_json: JsonOption = False) -> None:
    """Check a bundle against its bundle.json."""
    findings = validation.validate(bundle)
    valid = not console.has_errors(findings)
    if as_json:
        console.print_json({"valid": valid, "findings": findings})
    else:
        console.print_findings(findings)
        print(f"{bundle}: {'valid' if valid else 'not valid'}")
    console.finish(valid)
