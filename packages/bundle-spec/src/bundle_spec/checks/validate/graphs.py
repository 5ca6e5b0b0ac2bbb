"""Each graph is intact, and is what the manifest says."""

from collections.abc import Iterator, Mapping

import mlprogram
from bundle_spec.checks.validate.subject import Subject, at
from bundle_spec.errors import FileError
from bundle_spec.spec import signatures
from bundle_spec.spec.digests import is_stale
from bundle_spec.spec.manifest import (
    MANIFEST,
    Feature,
    Function,
    Graph,
    format_of,
    graphs_by_path,
    lineage,
    model_folders,
    source_of,
)
from bundle_spec.spec.models import compiler_of, describe, measure_functions, minimum_os, os_order
from bundle_spec.spec.rules import broken
from mlprogram import Finding
from mlprogram.internal import program_differences


def check_models(subject: Subject) -> Iterator[Finding]:
    damaged = model_folders(fault.where for fault in subject.unusable)
    models = model_folders(subject.readable) - damaged
    for name, graph in subject.manifest["graphs"].items():
        sound = {}
        for path in graph["formats"].values():
            if path not in models:
                continue
            is_alone = (
                format_of(path) == "mlmodelc" and graph["formats"].get("mlpackage") not in models
            )
            try:
                description = describe(subject.root / path, check=True, whole=is_alone)
            except mlprogram.Error as error:
                yield _unreadable(subject, path, error)
            else:
                yield from _check_items(subject, path)
                yield from _check_os(subject, path, description)
                yield from _check_signatures(name, graph, path, description)
                yield from _check_compiler(subject, name, path)
                sound[format_of(path)] = path
        if len(sound) == 2:
            yield from _check_program(subject, sound["mlpackage"], sound["mlmodelc"])


def check_formats(subject: Subject) -> Iterator[Finding]:
    manifest = subject.manifest
    for path in sorted(model_folders(manifest["files"]) - graphs_by_path(manifest).keys()):
        yield broken("graph-undeclared", path, expected="a graph that names it", found="none")
    for name, graph in manifest["graphs"].items():
        where, found = at("graphs", name, "formats"), ", ".join(graph["formats"])
        if "mlpackage" not in graph["formats"]:
            yield broken("package-missing", where, expected="mlpackage", found=found)
        for format in manifest.get("required_formats", []):
            if format not in graph["formats"]:
                yield broken("format-missing", where, expected=format, found=found)
        if is_stale(manifest, name):
            expected = f"a model compiled from {source_of(graph)} as it is now"
            path = graph["formats"]["mlmodelc"]
            yield broken("compiled-stale", path, expected=expected, found="other contents")


def _check_compiler(subject: Subject, name: str, path: str) -> Iterator[Finding]:
    declared = subject.manifest["graphs"][name].get("compiled_by")
    is_claimed = declared and format_of(path) == "mlmodelc"
    if is_claimed and (found := compiler_of(subject.root / path)) != declared:
        where = at("graphs", name, "compiled_by")
        yield broken("compiled-by", where, expected=declared, found=found or "no compiler")


def _check_program(subject: Subject, package: str, compiled: str) -> Iterator[Finding]:
    """Compare the programs themselves, since the manifest's `compiled_from` is only a claim."""
    try:
        for function, found in program_differences(subject.root / package, subject.root / compiled):
            expected = f"the program of {package}"
            yield broken(
                "compiled-program", f"{compiled}:{function}", expected=expected, found=found
            )
    except mlprogram.Error as error:  # in a part of a large program that was not decoded before
        path = package if str(error).startswith(str(subject.root / package)) else compiled
        yield _unreadable(subject, path, error)


def _unreadable(subject: Subject, path: str, error: mlprogram.Error) -> Finding:
    rule = "graph-unsupported" if isinstance(error, mlprogram.UnsupportedError) else "graph-damaged"
    return broken(rule, path, subject.explain(error, path))


def _check_items(subject: Subject, path: str) -> Iterator[Finding]:
    """Core ML refuses a package that lacks anything its index names, whether used or not."""
    if format_of(path) != "mlpackage":
        return
    try:
        entries = subject.json(f"{path}/Manifest.json")["itemInfoEntries"].values()
        items = [f"{path}/Data/{entry['path']}" for entry in entries]
    except (FileError, LookupError, TypeError) as error:
        yield broken("graph-damaged", path, f"Manifest.json cannot be read ({error})")
        return
    inside = (file for file in subject.present if file.startswith(f"{path}/"))
    for item in sorted(set(items).difference(*map(lineage, inside))):
        if not (subject.root / item).is_dir():
            message = "Manifest.json names an item that is absent"
            yield broken("graph-damaged", path, message, expected=item, found="no file")
        elif (subject.root / MANIFEST).exists():
            yield broken("graph-empty-folder", path, expected=f"a file in {item}", found="none")


def _check_os(subject: Subject, path: str, description: mlprogram.Description) -> Iterator[Finding]:
    for system, needed in minimum_os(description.specification_version).items():
        declared = subject.manifest["minimum_os"][system]
        if os_order(declared) < os_order(needed):
            where, message = at("minimum_os", system), f"{path} needs a later system"
            yield broken("minimum-os", where, message, expected=needed, found=declared)


def _check_signatures(
    name: str, graph: Graph, path: str, description: mlprogram.Description
) -> Iterator[Finding]:
    is_source = path == source_of(graph)
    rule = "graph-signature" if is_source else "compiled-differs"
    real = measure_functions(description)
    for keys, expected, found in _differences(graph["functions"], real, exact=is_source):
        where = at("graphs", name, "functions", *keys)
        yield broken(rule, where, f"{path} differs", expected=expected, found=found)
    if is_source and (default := description.default_function) != graph["default_function"]:
        where, expected = at("graphs", name, "default_function"), graph["default_function"]
        yield broken(rule, where, f"{path} differs", expected=expected, found=default)


def _differences(
    declared: Mapping[str, Function], real: Mapping[str, Function], *, exact: bool
) -> Iterator[tuple[tuple[str, ...], str, str]]:
    for function in {**declared, **real}:
        if function not in real:
            yield (function,), "a function", "nothing"
        elif function not in declared:
            yield (function,), "nothing", "a function"
        else:
            for kind in signatures.KINDS:
                ours, theirs = declared[function][kind], real[function][kind]
                for name in {**ours, **theirs}:
                    a, b = ours.get(name), theirs.get(name)
                    if a is None or b is None or not _agree(a, b, exact=exact):
                        yield (function, kind, name), _show(a), _show(b)


def _agree(declared: Feature, real: Feature, *, exact: bool) -> bool:
    """A compiled model may leave out shapes that its package states, but not contradict them."""
    if declared["dtype"] != real["dtype"]:
        return False
    if exact:
        return _show(declared) == _show(real)
    if "ranges" in real or "enumerated" in real:
        return signatures.covers(real, declared) and signatures.overlap(declared, real)
    return signatures.overlap(declared, real)


def _show(feature: Feature | None) -> str:
    if feature and "shape" in feature and ("ranges" in feature or "enumerated" in feature):
        return f"{signatures.show(feature)}, by default {feature['shape']}"
    return signatures.show(feature)
