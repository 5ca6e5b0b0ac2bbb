"""Every place that a dimension names holds its value."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bundle_spec import schema
from bundle_spec.errors import FileError
from bundle_spec.manifest import MANIFEST, Manifest, Place, path_in
from bundle_spec.textfile import read_json
from mlprogram import Finding


def check(root: Path, manifest: Manifest) -> Iterator[Finding]:
    for name, dimension in manifest.get("dimensions", {}).items():
        for index, place in enumerate(dimension["places"]):
            try:
                found = _value_at(root, manifest, place)
            except (LookupError, FileError):
                found = None
            if found != dimension["value"]:
                yield Finding(
                    rule="dimension-differs",
                    where=f"{MANIFEST}#{schema.to_pointer('dimensions', name, 'places', index)}",
                    message=f"{' '.join(map(str, place.values()))} is not the bundle's {name}",
                    expected=str(dimension["value"]),
                    found=str(found),
                )


def _value_at(root: Path, manifest: Manifest, place: Place) -> Any:
    if "pointer" in place:
        return schema.follow_pointer(read_json(path_in(root, place["file"])), place["pointer"])
    if "sidecar" in place:
        return manifest["sidecars"][place["sidecar"]]["shape"][place["axis"]]
    if "tokenizer" in place:
        tokenizer = read_json(path_in(root, place["tokenizer"]))
        added = (token["id"] for token in tokenizer["added_tokens"])
        return 1 + max(*tokenizer["model"]["vocab"].values(), *added)
    graph = manifest["graphs"][place["graph"]]
    function = graph["functions"][place.get("function", graph["default_function"])]
    feature = {**function["outputs"], **function["inputs"], **function["states"]}[place["tensor"]]
    # A range stands for its upper bound.
    return (
        feature["ranges"][place["axis"]][1]
        if "ranges" in feature
        else feature["shape"][place["axis"]]
    )
