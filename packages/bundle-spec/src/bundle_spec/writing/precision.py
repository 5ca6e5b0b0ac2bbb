"""The precision and compression of somebody else's model, read off its ops."""

from collections.abc import Collection
from pathlib import Path

import mlprogram
from bundle_spec.spec.manifest import Graph, Manifest, source_of
from mlprogram.internal import Package

# A float16 model has these in float32, at its inputs and outputs.
_COMPUTE_NOTHING = ("cast", "identity")
_QUANTIZED = {
    "constexpr_affine_dequantize": "quantized_data",
    "constexpr_blockwise_shift_scale": "data",
}


def declare_precisions(root: Path, manifest: Manifest, changed: Collection[str]) -> None:
    """For each graph that states none, or whose model is among the `changed`."""
    for graph in manifest["graphs"].values():
        path = source_of(graph)
        if path in changed:
            graph.pop("precision", None)
            graph.pop("compression", None)
        if "precision" not in graph and (root / path).is_dir():
            try:
                _measure(graph, Package(root / path, weights="unread"))
            except mlprogram.Error:
                continue  # `validate` names the damage


def _measure(graph: Graph, package: Package) -> None:
    dtypes, forms = set[str](), set[str]()
    for name in package.description.functions:
        body = package.function(name).body
        types = {each.name: each.type for op in body.walk() for each in op.outputs}
        for op in body.walk():
            if not op.is_constant and op.type not in _COMPUTE_NOTHING:
                dtypes.update(each.type.dtype for each in op.outputs)
            elif op.type.startswith("constexpr_"):
                operands = {
                    key: types[value] if isinstance(value, str) else value.type
                    for key, (value, *_) in op.inputs.items()
                }
                if op.type in _QUANTIZED:
                    forms.add(operands[_QUANTIZED[op.type]].dtype.removeprefix("u"))
                elif "lut" in operands and (shape := operands["lut"].shape):
                    # Since iOS 18 the last axis is the length of an entry.
                    entries = shape[-2] if len(shape) > 1 else shape[0]
                    forms.add(f"palette{(entries or 1).bit_length() - 1}")
                elif "sparse" in op.type:
                    forms.add("sparse")
    if {"float16", "float32"} <= dtypes:
        graph["precision"] = "mixed"
    elif dtypes & {"float16", "float32"}:
        graph["precision"] = "float16" if "float16" in dtypes else "float32"
    if forms:
        graph.setdefault("compression", forms.pop() if len(forms) == 1 else "mixed")
