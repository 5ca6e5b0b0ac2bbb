"""A card's few lines of use: the build's own, or else a call through coremltools."""

import shlex
from collections.abc import Iterator

from bundle_spec.hub.remote import parse_address
from bundle_spec.publish.markdown import escape, fenced
from bundle_spec.spec.manifest import Example, Feature, Manifest, format_of, source_of
from mlprogram import COMPUTE_UNIT_NAMES

# What coremltools takes for each dtype. It converts float32 for a float16 input.
_NUMPY_DTYPES = {"float16": "float32", "float32": "float32", "float64": "float64", "int32": "int32"}


def usage(manifest: Manifest, address: str | None) -> Iterator[str]:
    """Every example runs in a copy of the repository. With its `address`, the first makes one."""
    card = manifest.get("card", {})
    examples = card.get("examples") or list(_plain_examples(manifest))
    if not examples:
        return
    yield "## Use it"
    if address is None:
        yield "Download this repository, and go to its folder."
    for index, example in enumerate(examples):
        text, language = example["code"], example["language"]
        if address and index == 0:
            download = _download(manifest, address)
            if language == "sh":
                text = f"{download}\n{text}"
            else:
                yield fenced("sh", download)
        yield escape(example["text"])
        yield fenced(language, text)


def _download(manifest: Manifest, address: str) -> str:
    repository, revision = parse_address(address)
    folder = repository.partition("/")[2]
    if (variant := manifest.get("card", {}).get("variant")) in manifest.get("variants", {}):
        words = ["coreml-bundle", "pull", address, "--variant", str(variant), "--out", folder]
    else:
        branch = ["--revision", revision] if revision else []
        words = ["hf", "download", repository, *branch, "--local-dir", folder]
    return f"{shlex.join(words)}\ncd {shlex.quote(folder)}"


def _plain_examples(manifest: Manifest) -> Iterator[Example]:
    """Loads the first graph, and calls it if all that it needs are arrays."""
    for graph in list(manifest["graphs"].values())[:1]:
        path, name = source_of(graph), graph["default_function"]
        kind = "MLModel" if format_of(path) == "mlpackage" else "CompiledMLModel"
        units = COMPUTE_UNIT_NAMES[graph["compute_units"]]
        lines = [f"model = ct.models.{kind}({path!r}, compute_units=ct.ComputeUnit.{units})"]
        imports = ["import coremltools as ct"]
        function = graph["functions"].get(name)
        inputs = function["inputs"].items() if function else ()
        arrays = {key: _zeros(each) for key, each in inputs if not each.get("optional")}
        if function and arrays and all(arrays.values()):
            state = ", state=model.make_state()" if function["states"] else ""
            imports.append("import numpy as np")
            lines += [
                "inputs = {  # put your own in place of the zeros",
                *(f"    {key!r}: {zeros}," for key, zeros in arrays.items()),
                "}",
                f"outputs = model.predict(inputs{state})",
            ]
        which = "the first of its models" if len(manifest["graphs"]) > 1 else "the model"
        yield Example(
            text=f"On a Mac, coremltools loads {which}:",
            language="python",
            code="\n".join([*imports, "", *lines]),
        )


def _zeros(feature: Feature) -> str | None:
    if feature["dtype"] not in _NUMPY_DTYPES or not feature.get("shape"):
        return None
    return f"np.zeros({tuple(feature['shape'])}, np.{_NUMPY_DTYPES[feature['dtype']]})"
