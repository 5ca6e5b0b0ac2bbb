"""What must agree across files: dimensions, buckets and links."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from bundle_spec.checks.validate.subject import Subject, at, dangling
from bundle_spec.errors import FileError
from bundle_spec.spec import schema, signatures
from bundle_spec.spec.manifest import Bucket, Dimension, Feature, Manifest, Place, Tensor
from bundle_spec.spec.rules import broken
from mlprogram import Finding


class _DanglingError(Exception):
    """The manifest names something that it does not have."""


def check_dimensions(subject: Subject) -> Iterator[Finding]:
    manifest, places = subject.manifest, _Places(subject)
    yield from places.check(manifest.get("dimensions", {}), ("dimensions",))
    for index, bucket in enumerate(manifest.get("buckets", [])):
        if signatures.function_of(manifest, bucket["graph"], bucket["function"]):
            yield from places.check(bucket["dimensions"], ("buckets", index, "dimensions"), bucket)
        else:
            expected = f"function {bucket['function']} in graph {bucket['graph']}"
            yield broken("bucket-missing", at("buckets", index), expected=expected, found="nothing")


class _Places:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._json = cache(subject.json)

    def check(
        self,
        dimensions: Mapping[str, Dimension],
        keys: tuple[str | int, ...],
        bucket: Bucket | None = None,
    ) -> Iterator[Finding]:
        for name, dimension in dimensions.items():
            for index, place in enumerate(dimension["places"]):
                where = at(*keys, name, "places", index)
                if bucket and place.get("graph") == bucket["graph"]:
                    place = {"function": bucket["function"], **place}
                file = place.get("file") or place.get("tokenizer")
                if file in self._subject.manifest["files"] and file not in self._subject.readable:
                    continue  # another variant's, or reported already
                try:
                    label, found = self._read(place)
                except _DanglingError as error:
                    yield dangling(where, str(error))
                    continue
                except FileError as error:
                    label, found = self._subject.explain(error, ""), None
                if found != dimension["value"] or isinstance(found, bool):
                    yield broken(
                        "dimension-differs",
                        where,
                        f"{label} is not {name}",
                        expected=dimension["value"],
                        found="no value" if found is None else schema.brief(found),
                    )

    def _read(self, place: Place) -> tuple[str, Any]:
        """What a place is called, and what it holds."""
        manifest = self._subject.manifest
        if "file" in place and "pointer" in place:
            document = self._json(self._listed(place["file"]))
            label = f"{place['file']}#{place['pointer']}"
            return label, schema.follow_pointer(document, place["pointer"])
        if "tokenizer" in place:
            _, greatest = self._subject.id_range(self._listed(place["tokenizer"]))
            return f"the size of {place['tokenizer']}", greatest + 1
        if "sidecar" in place:
            if (sidecar := manifest.get("sidecars", {}).get(place["sidecar"])) is None:
                raise _DanglingError(f"sidecar {place['sidecar']}")
            owner, feature = place["sidecar"], Feature(dtype="", shape=sidecar["shape"])
        else:
            owner = "/".join(filter(None, (place["graph"], place.get("function"), place["tensor"])))
            _, feature = _find(manifest, place, ("states", "inputs", "outputs"))
        axis, boxes = place["axis"], signatures.boxes(feature)
        if any(axis >= len(box) for box in boxes):
            raise _DanglingError(f"axis {axis} of {owner}")
        # A flexible axis stands for its greatest length.
        return f"axis {axis} of {owner}", max((box[axis][1] for box in boxes), default=None)

    def _listed(self, path: str) -> str:
        if path not in self._subject.manifest["files"]:
            raise _DanglingError(f"listed {path}")
        return path


def check_links(subject: Subject) -> Iterator[Finding]:
    for index, link in enumerate(subject.manifest.get("links", [])):
        where = at("links", index)
        try:
            kind, source = _find(subject.manifest, link["source"], ("states", "outputs"))
            into: signatures.Kind = "states" if kind == "states" else "inputs"
            _, target = _find(subject.manifest, link["target"], (into,))
        except _DanglingError as error:
            yield dangling(where, str(error))
            continue
        if source["dtype"] != target["dtype"] or not signatures.overlap(source, target):
            names = (f"{end['graph']}/{end['tensor']}" for end in (link["source"], link["target"]))
            yield broken(
                "state-mismatch" if kind == "states" else "link-mismatch",
                where,
                " does not fit ".join(names),
                expected=signatures.show(target),
                found=signatures.show(source),
            )


def _find(
    manifest: Manifest, tensor: Tensor | Place, kinds: tuple[signatures.Kind, ...]
) -> tuple[signatures.Kind, Feature]:
    graph, name = tensor["graph"], tensor["tensor"]
    if graph not in manifest["graphs"]:
        raise _DanglingError(f"graph {graph}")
    if (function := signatures.function_of(manifest, graph, tensor.get("function"))) is None:
        raise _DanglingError(f"function {tensor.get('function', 'by default')} in graph {graph}")
    for kind in kinds:
        if name in function[kind]:
            return kind, function[kind][name]
    raise _DanglingError(f"{name} among the {' or '.join(kinds)} of graph {graph}")
