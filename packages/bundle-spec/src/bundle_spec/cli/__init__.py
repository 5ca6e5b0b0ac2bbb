"""`coreml-bundle`: argument parsing and printing only."""

from bundle_spec.cli import compare, contract, device, fix, publish, replay as replaying, verify
from bundle_spec.console import App

app = App("Check, inspect and publish bundles of Core ML packages.")
for module in (contract, verify, fix, replaying, compare, device, publish):
    app.add_typer(module.commands)
