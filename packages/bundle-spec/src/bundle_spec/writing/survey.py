"""Declares the models, arrays and tokenizers among some files, by reading them."""

from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

import mlprogram
from bundle_spec.errors import FileError, HubError
from bundle_spec.spec import schema
from bundle_spec.spec.manifest import (
    Graph,
    Manifest,
    Sidecar,
    format_of,
    graphs_by_path,
    model_folder,
    model_folders,
    probe_files,
    source_of,
)
from bundle_spec.spec.models import (
    describe,
    measure_compiler,
    measure_functions,
    minimum_os,
    raise_minimum_os,
)
from bundle_spec.spec.sidecars import npy_layout
from bundle_spec.spec.tokenizers import guess_format, read_tokens

Fetch = Callable[[str], Path]
"""Gives the place on disk of a bundle's file or model."""


def survey(
    manifest: Manifest, present: Collection[str], fetch: Fetch
) -> list[tuple[str, mlprogram.Error]]:
    """Declare the models, arrays and tokenizers among the files, and measure the declared again.

    Returns the paths that could not be read, each with its error.
    """
    pair_models(manifest)
    errors: list[tuple[str, mlprogram.Error]] = []
    here = model_folders(present)
    for graph in manifest["graphs"].values():
        for path in sorted(here.intersection(graph["formats"].values())):
            try:
                description = describe(fetch(path))
                if format_of(path) == "mlmodelc":
                    measure_compiler(graph, fetch(path))
            except HubError:
                raise
            except mlprogram.Error as error:
                errors.append((path, error))
                continue
            if path == source_of(graph):
                graph["default_function"] = description.default_function
                graph["functions"] = measure_functions(description)
            raise_minimum_os(manifest, description)
    manifest["minimum_os"] = manifest["minimum_os"] or minimum_os()
    probes = probe_files(manifest)
    for path in (each for each in present if not model_folder(each) and each not in probes):
        try:
            _declare_data(manifest, path, fetch)
        except FileError as error:
            errors.append((path, error))
    return errors


def pair_models(manifest: Manifest) -> None:
    """Make the graphs match the listed models. `x.mlpackage` and `x.mlmodelc` are one graph."""
    models = model_folders(manifest["files"])
    graphs = manifest["graphs"]
    for name, graph in list(graphs.items()):
        graph["formats"] = {key: path for key, path in graph["formats"].items() if path in models}
        if len(graph["formats"]) < 2:
            graph.pop("compiled_from", None)
        if "mlmodelc" not in graph["formats"]:
            graph.pop("compiled_by", None)
        if not graph["formats"]:
            del graphs[name]
    undeclared = models - graphs_by_path(manifest).keys()
    for path in sorted(undeclared, key=lambda each: (format_of(each) == "mlmodelc", each)):
        partners = _graphs_lacking(path, graphs.values(), models)
        if partners:
            partners[0]["formats"][format_of(path)] = path
            continue
        stem = path.rpartition(".")[0]
        name = next(each for each in (Path(stem).name, stem, path) if each and each not in graphs)
        graphs[name] = Graph(
            role=name,
            formats={format_of(path): path},
            compute_units="all",
            default_function="main",
            functions={},
        )


def _graphs_lacking(path: str, graphs: Iterable[Graph], models: Collection[str]) -> Sequence[Graph]:
    """The graphs that this model could be the missing format of.

    Their model has the same stem. It is in the same folder, unless only these two have that stem.
    """
    model = Path(path)
    is_pair = sum(Path(each).stem == model.stem for each in models) == 2
    return [
        graph
        for graph in graphs
        if format_of(path) not in graph["formats"]
        and (other := Path(source_of(graph))).stem == model.stem
        and (is_pair or other.parent == model.parent)
    ]


def _declare_data(manifest: Manifest, path: str, fetch: Fetch) -> None:
    if path.endswith(".npy"):
        layout = npy_layout(fetch(path))
        if layout.dtype.name in schema.builtin("bundle")["$defs"]["dtype"]["enum"]:
            measured = Sidecar(dtype=layout.dtype.name, shape=list(layout.shape))
            manifest.setdefault("sidecars", {}).setdefault(path, measured).update(measured)
    elif (format := guess_format(path)) and path not in manifest.get("tokenizers", {}):
        try:
            read_tokens(fetch(path), format)
        except FileError:
            return  # only its name was a tokenizer's
        manifest.setdefault("tokenizers", {})[path] = {"format": format}
