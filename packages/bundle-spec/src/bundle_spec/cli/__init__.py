"""`coreml-bundle`: argument parsing and printing only."""

from bundle_spec.cli import contract, device, publish, replay as replaying
from bundle_spec.console import App

app = App("Check, inspect and publish bundles of Core ML packages.")
for module in (contract, replaying, device, publish):
    app.add_typer(module.commands)
