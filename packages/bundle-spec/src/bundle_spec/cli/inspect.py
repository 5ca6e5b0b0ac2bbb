"""What `inspect` prints: a bundle, as an app developer needs to see it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from bundle_spec import console
from bundle_spec.checks import inspect
from bundle_spec.checks.diff.snapshot import Snapshot
from bundle_spec.spec import signatures
from bundle_spec.spec.devices import lacking
from bundle_spec.spec.digests import current_comparisons, current_replays, is_verified
from bundle_spec.spec.manifest import MANIFEST, Graph, Manifest, Sidecar, Tensor
from mlprogram import Cost


def print_bundle(bundle: str, *, cost: bool, as_json: bool) -> None:
    subject = inspect.open_subject(bundle)
    manifest = subject.manifest
    if as_json:
        variants = manifest.get("variants", {})
        result = {
            "manifest": manifest,
            "verified": is_verified(manifest),
            "download": inspect.downloads(subject, None),
            "variants": {name: inspect.downloads(subject, name) for name in variants},
        }
        console.print_json(result | ({"cost": inspect.costs(subject)} if cost else {}))
        return
    for line in _summary(manifest, is_declared=subject.declared):
        print(console.printable(line))
    if cost:
        _print_costs(inspect.costs(subject), manifest)
    else:
        _print_contract(manifest)
        _print_downloads(subject)


def _summary(manifest: Manifest, *, is_declared: bool) -> Iterator[str]:
    version = manifest["version"] if is_declared else f"(no {MANIFEST}: read from its files)"
    yield f"{manifest['name']} {version}" + (" (a stand-in)" if manifest.get("stand_in") else "")
    yield from manifest.get("description", "").splitlines()
    yield f"Minimum OS: {', '.join(' '.join(each) for each in manifest['minimum_os'].items())}"
    if formats := manifest.get("required_formats"):
        yield f"Required formats: {', '.join(formats)}"
    for terms in manifest.get("licenses", []):
        yield f"Licence: {terms['id']} ({', '.join(terms['files'])})"
    for part, source in manifest.get("sources", {}).items():
        yield f"Source of {part}: {source['location']} {source.get('revision', '')}".rstrip()
    engines = ", ".join(sorted({each["engine"] for each in current_comparisons(manifest)}))
    yield f"Verified: {f'on {engines}' if is_verified(manifest) else 'no'}"
    for run in current_replays(manifest):
        verdict = "passed" if run["passed"] else "failed"
        yield f"Replayed: {verdict} on {run['engine']} ({run['chip']}, {run['os']}{lacking(run)})"


def _print_contract(manifest: Manifest) -> None:
    for name, graph in manifest["graphs"].items():
        traits = (graph["compute_units"], graph.get("precision"), graph.get("compression"))
        title = f"Graph {name} (role {graph['role']}; {', '.join(filter(None, traits))})"
        title += f": {', '.join(graph['formats'].values())}"
        title += f" (compiled by {graph['compiled_by']})" if "compiled_by" in graph else ""
        _section(title, ("function", "kind", "name", "type"), _feature_rows(graph))
    dimensions = manifest.get("dimensions", {})
    _section("Dimensions", ("name", "value"), ((k, v["value"]) for k, v in dimensions.items()))
    buckets = (
        (
            b["graph"],
            b["function"],
            ", ".join(f"{k} {v['value']}" for k, v in b["dimensions"].items()),
        )
        for b in manifest.get("buckets", [])
    )
    _section("Buckets", ("graph", "function", "dimensions"), buckets)
    links = ((_end(link["source"]), _end(link["target"])) for link in manifest.get("links", []))
    _section("Links", ("from", "to"), links)
    sidecars = manifest.get("sidecars", {})
    rows = ((path, f"{s['dtype']} {s['shape']}", _scaling(s)) for path, s in sidecars.items())
    _section("Sidecars", ("file", "type", "real value"), rows)
    tokenizers = manifest.get("tokenizers", {})
    _section("Tokenizers", ("file", "format"), ((k, v["format"]) for k, v in tokenizers.items()))


def _feature_rows(graph: Graph) -> Iterator[tuple[str, ...]]:
    for name, function in graph["functions"].items():
        is_default = name == graph["default_function"] and len(graph["functions"]) > 1
        label = f"{name} (default)" if is_default else name
        for kind, key, feature in signatures.each_feature(function):
            yield label, kind.removesuffix("s"), key, signatures.show(feature)
            label = ""


def _end(tensor: Tensor) -> str:
    return ":".join(filter(None, (tensor["graph"], tensor.get("function"), tensor["tensor"])))


def _scaling(sidecar: Sidecar) -> str:
    if (scales := sidecar.get("scales")) is None:
        return "as stored"
    return f"stored x {scales['path']}[index on axis {scales['axis']}] / {scales['divisor']:g}"


def _print_downloads(subject: Snapshot) -> None:
    variants = subject.manifest.get("variants", {})
    for name in variants or (None,):
        sizes = inspect.downloads(subject, name)
        title = "Download" if name is None else f"Download of variant {name}"
        title += f": {sum(sizes.values()):,} bytes"
        if name is not None and "description" in variants[name]:
            title += f". {variants[name]['description']}"
        _section(title, ("bytes", "file"), ((f"{size:,}", path) for path, size in sizes.items()))


def _print_costs(costs: Mapping[str, Mapping[str, Cost]], manifest: Manifest) -> None:
    each = [(graph, name, cost) for graph in costs for name, cost in costs[graph].items()]
    rows = (
        (
            graph,
            name,
            f"{cost.weight_bytes:,}",
            f"{cost.state_bytes:,}",
            f"{cost.multiply_adds:,}{'' if cost.exact else '*'}",
            f"{cost.ops:,}",
        )
        for graph, name, cost in each
    )
    header = ("graph", "function", "weight bytes", "state bytes", "multiply-adds", "ops")
    _section("Cost of one call", header, rows)
    if not all(cost.exact for _, _, cost in each):
        print("* Flexible axes are counted as 1.")
    if absent := [name for name in manifest["graphs"] if name not in costs]:
        print(
            console.printable(f"Not counted, since they are not in this copy: {', '.join(absent)}")
        )


def _section(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    if table := list(rows):
        print(f"\n{console.printable(title)}")
        console.print_table(header, table)
