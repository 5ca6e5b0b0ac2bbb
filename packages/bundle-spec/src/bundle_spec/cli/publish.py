"""Commands that move bundles to and from the Hub."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import bundle_spec
from bundle_spec import console
from bundle_spec.console import BundleArgument, JsonOption

if TYPE_CHECKING:
    from bundle_spec.publish.push import Override, Push

commands = typer.Typer()
_log = logging.getLogger(__name__)


def _flag(name: str, help: str) -> object:
    return typer.Option(name, help=help)


@commands.command()
def push(
    bundle: BundleArgument,
    repository: Annotated[str, typer.Argument(metavar="REPOSITORY", help="owner/name on the Hub.")],
    revision: Annotated[
        str | None, typer.Option(metavar="BRANCH", help="A staging branch. Default: main.")
    ] = None,
    parent: Annotated[
        str | None, typer.Option(metavar="COMMIT", help="Refuse unless the branch is at COMMIT.")
    ] = None,
    public: Annotated[
        bool, _flag("--public", "Create a public repository, not a private one.")
    ] = False,
    private: Annotated[bool, _flag("--private", "Refuse a repository that is public.")] = False,
    dry_run: Annotated[bool, _flag("--dry-run", "Check and plan, but send nothing.")] = False,
    changelog: Annotated[
        bool, _flag("--changelog", "First write what differs from main into CHANGELOG.md.")
    ] = False,
    unverified: Annotated[
        bool, _flag("--allow-unverified", "Push to main though it is not verified.")
    ] = False,
    missing_formats: Annotated[
        bool, _flag("--allow-missing-formats", "Push to main without a required format.")
    ] = False,
    no_replay: Annotated[
        bool, _flag("--allow-no-replay", "Push to main though no Mac has run it.")
    ] = False,
    breaking: Annotated[
        bool, _flag("--allow-breaking", "Push to main though existing apps would break.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Validate and lint a bundle, then publish it as one commit."""
    overrides: dict[Override, bool] = {
        "push-unverified": unverified,
        "push-format": missing_formats,
        "push-replay": no_replay,
        "push-breaking": breaking,
    }
    result = bundle_spec.push(
        bundle,
        repository,
        revision=revision,
        parent=parent,
        private=private,
        public=public,
        dry_run=dry_run,
        changelog=changelog,
        allow=[rule for rule, given in overrides.items() if given],
    )
    if as_json:
        console.print_json(result)
    else:
        console.print_findings(result.findings)
        for line in _describe(result):
            print(console.printable(line))
    if result.private and result.commit:
        from bundle_spec.publish.push import how_to_publish

        _log.info("%s is private. %s", result.repository, how_to_publish(result.repository))
    console.finish(result.accepted)


def _describe(result: "Push") -> list[str]:
    target = f"{result.repository}@{result.revision}"
    if not result.accepted:
        return [f"{target}: refused, and nothing was sent"]
    lines = [f"+ {path}" for path in result.uploads] + [f"- {path}" for path in result.removals]
    sent = f"{result.upload_bytes:,} bytes" + (f", tag {result.tag}" if result.tag else "")
    if result.commit is None:
        return [*lines, f"{target}: a dry run; would send {sent}"]
    if result.commit == result.parent:
        return [f"{target}: already at this bundle, commit {result.commit}"]
    return [*lines, f"{target}: commit {result.commit} on {result.parent}, {sent}"]


@commands.command()
def pull(
    address: Annotated[str, typer.Argument(metavar="BUNDLE", help="owner/name[@revision].")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Default: the cache that commands look in.")
    ] = None,
    variant: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Only this variant, and the probes for `replay`."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Download a bundle as real files, and print its folder."""
    result = bundle_spec.pull(address, out=out, variant=variant)
    if as_json:
        console.print_json(result)
    else:
        _log.info("Commit %s; %s bytes downloaded.", result.commit, f"{result.download_bytes:,}")
        print(console.printable(result.path))
