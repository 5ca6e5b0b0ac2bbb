"""Every call that worked on the old graphs works on the new, and gives what it gave."""

from collections.abc import Iterator

from bundle_spec.checks.diff.settings import Settings
from bundle_spec.checks.diff.snapshot import Snapshot
from bundle_spec.spec import signatures
from bundle_spec.spec.manifest import Feature, Function, Graph, graphs_by_path, is_under, source_of
from bundle_spec.spec.rules import broken
from mlprogram import Finding

# Of these a manifest gives only the kind, and not an image's size or a dictionary's keys.
_OPAQUE_DTYPES = ("image", "dictionary", "sequence", "unknown")


def check_graphs(old: Snapshot, new: Snapshot, settings: Settings) -> Iterator[Finding]:
    """Old and new graphs are matched by path, or by their place in the app's config."""
    earlier, by_path = graphs_by_path(old.manifest), graphs_by_path(new.manifest)
    for name, before in old.manifest["graphs"].items():
        is_gone = old.declared and new.declared and name not in new.manifest["graphs"]
        if is_gone and not settings.is_named(source_of(before)):
            yield broken("graph-removed", name, expected="a graph", found="nothing")
        paths = [p for p in (source_of(before), *before["formats"].values()) if p in by_path]
        if not paths:
            continue  # reported as a removed file
        path, after = paths[0], by_path[paths[0]]
        unread = {*paths, source_of(before), source_of(after)} & {*old.unread, *new.unread}
        if not unread:
            yield from _check_graph(path, before, after, settings)
        if (unread or _is_opaque(before)) and _program(old, paths) != _program(new, paths):
            why = "cannot be read" if unread else "takes or gives something other than arrays"
            yield broken("not-comparable", path, f"the model changed, and it {why}")
    for (path, name), (new_path, new_name) in settings.successors():
        functions = earlier[path]["functions"][name], by_path[new_path]["functions"][new_name]
        yield from _check_function(f"{path}:{name}", *functions, settings)


def _is_opaque(graph: Graph) -> bool:
    return any(
        feature["dtype"] in _OPAQUE_DTYPES
        for function in graph["functions"].values()
        for _, _, feature in signatures.each_feature(function)
    )


def _program(snapshot: Snapshot, models: list[str]) -> dict[str, str]:
    return {
        path: entry["sha256"]
        for path, entry in snapshot.manifest["files"].items()
        if is_under(path, models) and "/weights/" not in path
    }


def _check_graph(path: str, old: Graph, new: Graph, settings: Settings) -> Iterator[Finding]:
    before, after = old["default_function"], new["default_function"]
    if before != after and not settings.is_named(path, before):
        message = "the default function is another"
        yield broken("function-removed", path, message, expected=before, found=after)
    for name, function in old["functions"].items():
        if settings.is_named(path, name):
            continue  # it is compared with the one that the new config names
        if name in new["functions"]:
            yield from _check_function(f"{path}:{name}", function, new["functions"][name], settings)
        else:
            found = ", ".join(new["functions"])
            yield broken("function-removed", f"{path}:{name}", "gone", expected=name, found=found)


def _check_function(
    where: str, old: Function, new: Function, settings: Settings
) -> Iterator[Finding]:
    def changed(
        rule: str, name: str, message: str, a: Feature | None, b: Feature | None
    ) -> Finding:
        expected, found = signatures.show(a), signatures.show(b)
        return broken(rule, f"{where}:{name}", message, expected=expected, found=found)

    for kind, name, before in signatures.each_feature(old):
        after, noun = new[kind].get(name), kind.removesuffix("s")
        if after is None:
            yield changed("feature-removed", name, f"the {noun} is gone", before, after)
        elif before["dtype"] != after["dtype"]:
            yield changed("dtype-changed", name, f"the {noun} has another dtype", before, after)
        elif not (_keeps_shape(kind, before, after) or _follows_config(before, after, settings)):
            yield changed("shape-changed", name, f"the {noun} has another shape", before, after)
    for name, after in new["inputs"].items():
        earlier = old["inputs"].get(name)
        if not after.get("optional") and (earlier is None or earlier.get("optional")):
            yield changed("input-required", name, "the input is now required", earlier, after)
    if not old["states"]:  # an app that makes a state gets any new tensors in it
        for name, after in new["states"].items():
            yield changed("input-required", name, "a call now needs a state", None, after)
    if lost := _lost_pairing(old, new):
        message = "enumerated shapes pair up by index, and one pairing is gone"
        yield broken("shape-changed", where, message, expected=lost, found="no such entry")


def _follows_config(old: Feature, new: Feature, settings: Settings) -> bool:
    is_fixed = not {"ranges", "enumerated"} & {*old, *new}
    return is_fixed and settings.accounts_for(old.get("shape"), new.get("shape"))


def _keeps_shape(kind: signatures.Kind, old: Feature, new: Feature) -> bool:
    before, after = signatures.boxes(old), signatures.boxes(new)
    if kind == "inputs":
        return not after or (bool(before) and signatures.covers(new, old))
    if "ranges" in old or "enumerated" in old:
        return signatures.covers(new, old)
    return not before or before == after


def _lost_pairing(old: Function, new: Function) -> dict[str, list[int]] | None:
    names = [
        name
        for name, feature in old["inputs"].items()
        if "enumerated" in feature and "enumerated" in new["inputs"].get(name, {})
    ]
    before, after = (
        list(zip(*(function["inputs"][name]["enumerated"] for name in names), strict=False))
        for function in (old, new)
    )
    lost = next((shapes for shapes in before if shapes not in after), None)
    return dict(zip(names, lost, strict=True)) if lost and len(names) > 1 else None
