"""What a card says of the files: what an app downloads, and each model's signatures."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from bundle_spec.publish.markdown import code, escape, file_link, folded, table
from bundle_spec.spec import signatures
from bundle_spec.spec.manifest import Function, Graph, Manifest, is_under
from bundle_spec.spec.variants import variant_files

_PRECISIONS = {"mixed": "float16 and float32"}
_COMPRESSIONS = {
    "none": "",
    "mixed": "mixed widths",
    "sparse": "pruned",
    **{f"int{bits}": f"{bits}-bit integers" for bits in (4, 8)},
    **{f"{key}{bits}": f"{bits}-bit palettes" for key in ("pal", "palette") for bits in range(9)},
}


def download_size(manifest: Manifest) -> str:
    """For the top of the card."""
    sizes = {_size(manifest, variant_files(manifest, n)) for n in manifest.get("variants", {})}
    sizes = sizes or {_size(manifest, manifest["files"])}
    least, most = _bytes(min(sizes)), _bytes(max(sizes))
    return least if least == most else f"{least} to {most}, by variant"


def downloads(manifest: Manifest) -> Iterator[str]:
    yield "## What an app downloads"
    files, variants = manifest["files"], manifest.get("variants", {})
    whole = _bytes(_size(manifest, files))
    if variants:
        which = "one variant" if len(variants) > 1 else "this variant"
        yield f"The whole repository has {whole}. An app needs only {which}:"
        rows = (
            (
                code(name),
                _bytes(_size(manifest, variant_files(manifest, name))),
                escape(variant.get("description", "")),
            )
            for name, variant in variants.items()
        )
        yield table(("Variant", "Size", "What it is for"), rows)
    else:
        yield f"The whole repository, which has {whole}."
    listing = "the paths of each variant, and " if variants else ""
    yield f"{file_link('bundle.json')} lists {listing}every file's size and SHA-256."
    if recorded := [path for path, entry in files.items() if entry.get("measurement")]:
        yield f"Benchmarks and samples: {', '.join(map(file_link, recorded))}."


def precision(manifest: Manifest) -> str:
    """For the top of the card. Nothing, unless every graph states its own."""
    graphs = manifest["graphs"].values()
    if not graphs or not all("precision" in graph for graph in graphs):
        return ""
    stated = {graph["precision"] for graph in graphs}
    only = stated.pop() if len(stated) == 1 else "mixed"
    forms = [_compression(graph) for graph in graphs]
    text = _PRECISIONS.get(only, only)
    if compressed := list(dict.fromkeys(filter(None, forms))):
        text += f", with weights as {' or '.join(compressed)}"
        text += "" if all(forms) else " in some of the models"
    return text


def models(manifest: Manifest) -> Iterator[str]:
    yield "## Models and signatures"
    graphs = manifest["graphs"]
    rows = (
        (
            code(path),
            _bytes(_size(manifest, (each for each in manifest["files"] if is_under(each, {path})))),
            code(graph["compute_units"]),
            _PRECISIONS.get(graph.get("precision", ""), graph.get("precision", "")),
            _compression(graph),
        )
        for graph in graphs.values()
        for path in graph["formats"].values()
    )
    header = ("Model", "Size", "Compute units", "Precision", "Weights")
    yield folded("Each model's size and compute units", table(header, rows))

    alike = defaultdict(list)  # the chunks of one model mostly have the same signature
    for name, graph in graphs.items():
        for key, function in graph["functions"].items():
            suffix = f" {code(key)}" if len(graph["functions"]) > 1 or key != "main" else ""
            alike[_signature(function)].append(code(name) + suffix)
    lines = (("<br>".join(names), *signature) for signature, names in alike.items())
    columns = ("Model and function", "Inputs", "Outputs", "States")
    yield folded("Inputs, outputs and states", table(columns, lines))


def _signature(function: Function) -> tuple[str, ...]:
    return tuple(
        "<br>".join(
            f"{code(name)} {' or '.join(map(code, signatures.show(feature).split(' | ')))}"
            for name, feature in function[kind].items()
        )
        for kind in signatures.KINDS
    )


def _compression(graph: Graph) -> str:
    label = graph.get("compression", "none")
    return _COMPRESSIONS.get(label, escape(label))


def _size(manifest: Manifest, paths: Iterable[str]) -> int:
    return sum(manifest["files"][path]["size"] for path in paths)


def _bytes(size: int) -> str:
    """In the Hub's own units, which are decimal."""
    for power, unit in ((9, "GB"), (6, "MB"), (3, "kB")):
        if (value := float(f"{size:.3g}") / 10**power) >= 1:
            return f"{value:g} {unit}"
    return f"{size} bytes"
