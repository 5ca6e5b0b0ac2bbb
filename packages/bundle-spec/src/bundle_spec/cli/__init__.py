"""`coreml-bundle`: argument parsing and printing only."""

from bundle_spec.cli import contract
from bundle_spec.console import App

app = App("Check, inspect and publish bundles of Core ML packages.")
app.add_typer(contract.commands)
