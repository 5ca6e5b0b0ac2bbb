"""A manifest for files that somebody else made, or changed by hand."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

import mlprogram
from bundle_spec.errors import BundleError, FileError, HubError
from bundle_spec.paths import user_path
from bundle_spec.spec import schema
from bundle_spec.spec.digests import changed_config, config_hashes, is_verified
from bundle_spec.spec.files import is_saved_page, list_files, measure_files
from bundle_spec.spec.manifest import (
    LICENSE_NAMES,
    MANIFEST,
    Graph,
    License,
    Manifest,
    Sidecar,
    format_of,
    model_folder,
    new_manifest,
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
from bundle_spec.spec.variants import identify
from bundle_spec.writing.keeping import join_variants
from bundle_spec.writing.transaction import edit
from mlprogram.types import StrPath

_log = logging.getLogger(__name__)

Fetch = Callable[[str], Path]
"""Gives the place on disk of a bundle's file or model."""


def init(
    folder: StrPath,
    *,
    name: str | None = None,
    version: str | None = None,
    license: str | None = None,
) -> Manifest:
    """Write a folder's `bundle.json`, or measure its files again. No other file is changed.

    What is declared is kept, unless it describes a file that is gone. A new or changed file is
    marked as a person's, so that no tool takes it for its own.
    """
    root = user_path(folder).resolve()
    with edit(folder, manifest=new_manifest(root.name, "0.1.0")) as draft:
        manifest, is_new = draft.manifest, not (root / MANIFEST).exists()
        present, listed = list_files(root), {**manifest["files"]}
        hashes = {path: entry["sha256"] for path, entry in listed.items()}
        if is_new and not any(map(model_folder, present)):
            raise BundleError(f"{folder}: expected a .mlpackage or .mlmodelc in it, found none.")
        config, was_verified = config_hashes(manifest), is_verified(manifest)
        remeasure(root, manifest, present)
        for path in (each for each in present if is_saved_page(root, each)):
            raise BundleError(
                f"{root / path}: it is a web page, which a download saved in the file's place. "
                "Download it again."
            )
        built = set(map(model_folder, listed)) - {None}
        for path in present:
            entry = manifest["files"][path]
            if path not in listed and model_folder(path) not in built:
                entry["added"] = True
            if entry["sha256"] != hashes.get(path):
                entry["by_hand"] = True
        join_variants(manifest, present, set(present).difference(listed))
        declared = {*manifest.get("sidecars", {}), *manifest.get("tokenizers", {})}
        # Declaring a file that a build left undeclared would undo its verification.
        settled = {path for path in listed if was_verified and not model_folder(path)} - declared
        surveyed = [path for path in present if path not in settled]
        for _, error in survey(manifest, surveyed, lambda relative: root / relative):
            raise error
        manifest["name"] = name or manifest["name"]
        manifest["version"] = version or manifest["version"]
        texts = [p for p in present if p.rpartition("/")[2].lower().startswith(LICENSE_NAMES)]
        if license and len(manifest.get("licenses", [])) > 1:
            raise BundleError(f"{folder}: it has several licences. Edit {MANIFEST} instead.")
        if license and manifest.get("licenses"):
            manifest["licenses"][0]["id"] = license
        elif license or (is_new and texts):
            manifest["licenses"] = [License(id=license or "other", files=texts or ["LICENSE"])]
        if was_verified and changed_config(manifest, since=config):
            # Spec 1.0 did not record the config, and this is the last that is known of it.
            manifest["verification"].setdefault("config", config)
    if was_verified and not is_verified(manifest):
        advice = "Run its `verify` again; `coreml-bundle validate` says what changed."
        _log.warning("%s is no longer verified. %s", folder, advice)
    return manifest


def remeasure(root: Path, manifest: Manifest, present: Sequence[str]) -> None:
    """List the `present` files as they are now, and forget those that are gone."""
    files = manifest["files"]
    _, expected = identify(manifest, set(present))  # a copy of one variant keeps the others' files
    gone = expected.difference(present)
    for relative in sorted(gone):
        _log.warning("%s is listed, but gone.", root / relative)
        if files.pop(relative).get("added"):
            for variant in manifest.get("variants", {}).values():
                variant["paths"] = [path for path in variant["paths"] if path != relative]
        manifest.get("sidecars", {}).pop(relative, None)
        manifest.get("tokenizers", {}).pop(relative, None)
        if relative in manifest.get("probes", []):
            manifest["probes"].remove(relative)
    changed = set()
    for relative, measured in measure_files(root, present).items():
        if relative not in files or files[relative]["sha256"] != measured["sha256"]:
            changed.add(model_folder(relative))
        files.setdefault(relative, measured).update(measured)
    for graph in manifest["graphs"].values():
        if graph["formats"].get("mlmodelc") in changed:  # by hand, from who knows what
            graph.pop("compiled_from", None)


def survey(
    manifest: Manifest, present: Collection[str], fetch: Fetch
) -> list[tuple[str, mlprogram.Error]]:
    """Declare the models, arrays and tokenizers among the files, and measure the declared again.

    Returns the paths that could not be read, each with its error.
    """
    pair_models(manifest)
    errors: list[tuple[str, mlprogram.Error]] = []
    here = set(filter(None, map(model_folder, present)))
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
    models = {folder for folder in map(model_folder, manifest["files"]) if folder}
    graphs = manifest["graphs"]
    for name, graph in list(graphs.items()):
        graph["formats"] = {key: path for key, path in graph["formats"].items() if path in models}
        if len(graph["formats"]) < 2:
            graph.pop("compiled_from", None)
        if "mlmodelc" not in graph["formats"]:
            graph.pop("compiled_by", None)
        if not graph["formats"]:
            del graphs[name]
    declared = {path for graph in graphs.values() for path in graph["formats"].values()}
    for path in sorted(models - declared, key=lambda each: (format_of(each) == "mlmodelc", each)):
        twins = _twins(path, graphs.values(), models)
        if twins:
            twins[0]["formats"][format_of(path)] = path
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


def _twins(path: str, graphs: Iterable[Graph], models: Collection[str]) -> Sequence[Graph]:
    """Graphs that lack this format: beside it, or elsewhere if only the two have the name."""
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
