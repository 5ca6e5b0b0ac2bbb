"""What a bundle must show before it is pushed, as far as its manifest can tell."""

from collections.abc import Iterator, Sequence

from bundle_spec.spec.devices import lacking, missing_devices
from bundle_spec.spec.digests import current_comparisons, current_replays, is_verified
from bundle_spec.spec.manifest import MANIFEST, Manifest
from bundle_spec.spec.models import is_portably_compiled
from bundle_spec.spec.rules import broken
from mlprogram import Finding


def for_any_branch(manifest: Manifest, validation: Sequence[Finding]) -> Iterator[Finding]:
    if manifest.get("stand_in"):
        yield broken("push-stand-in", f"{MANIFEST}#/stand_in")
    for rule, gate in (
        ("variant-copy", "push-partial"),
        ("license-missing", "push-license"),
        ("file-private", "push-private"),
    ):
        yield from (broken(gate, each.where) for each in validation if each.rule == rule)


def for_default_branch(manifest: Manifest, validation: Sequence[Finding]) -> Iterator[Finding]:
    if not is_verified(manifest):
        found = "a failure" if current_comparisons(manifest) else "none for these files"
        yield broken("push-unverified", f"{MANIFEST}#/verification", found=found)

    for each in validation:
        if each.rule == "format-missing":
            yield broken("push-format", each.where, expected=each.expected, found=each.found)

    # A failure on compute units that the app does not use says nothing against the bundle.
    declared = {name: graph["compute_units"] for name, graph in manifest["graphs"].items()}
    replays = [
        each
        for each in current_replays(manifest)
        if each["engine"] == "coreml" and each["compute_units"].items() <= declared.items()
    ]
    failed = [f"{each['chip']}, {each['os']}" for each in replays if not each["passed"]]
    if failed or not replays:
        found = f"a failure on {'; '.join(failed)}" if failed else "none for these files"
        yield broken("push-replay", f"{MANIFEST}#/replays", found=found)
        return

    first, replays = replays[0], [each for each in replays if not missing_devices(each)]
    if not replays:
        found = f"only a run on {first['chip']}, {first['os']}{lacking(first)}"
        yield broken("push-replay", f"{MANIFEST}#/replays", found=found)
        return

    # Apple's compiler never checked a portably compiled graph, so Core ML must have run each one.
    loaded = {name for each in replays for name in each["compute_units"]}
    graphs = manifest["graphs"].items()
    if unseen := [name for name, g in graphs if is_portably_compiled(g) and name not in loaded]:
        found = f"no probe that ran the portable compiler's {', '.join(unseen)}"
        yield broken("push-replay", f"{MANIFEST}#/replays", found=found)
