"""What a declared input, output or state allows, and how it is written for people."""

from collections.abc import Iterator, Mapping
from typing import Literal

from bundle_spec.spec.manifest import Feature, Function, Manifest

Kind = Literal["inputs", "outputs", "states"]
KINDS: tuple[Kind, ...] = ("inputs", "outputs", "states")

Box = list[tuple[float, float]]
"""A set of shapes: each axis's least and greatest length."""


def function_of(manifest: Manifest, graph: str, function: str | None) -> Function | None:
    """A declared function. Without a name, the graph's default."""
    entry = manifest["graphs"].get(graph)
    return entry["functions"].get(function or entry["default_function"]) if entry else None


def each_feature(function: Function) -> Iterator[tuple[Kind, str, Feature]]:
    for kind in KINDS:
        for name, feature in function[kind].items():
            yield kind, name, feature


def boxes(feature: Feature) -> list[Box]:
    """The shapes that a feature can have. There are none if it leaves its shape open."""
    if ranges := feature.get("ranges"):
        return [[(low or 0, float("inf") if high is None else high) for low, high in ranges]]
    shapes = feature.get("enumerated") or ([feature["shape"]] if "shape" in feature else [])
    return [[(size, size) for size in shape] for shape in shapes]


def overlap(first: Feature, second: Feature) -> bool:
    """Whether some shape suits both."""
    pairs = [(a, b) for a in boxes(first) for b in boxes(second)]
    return not pairs or any(
        len(a) == len(b) and all(x[0] <= y[1] and y[0] <= x[1] for x, y in zip(a, b, strict=True))
        for a, b in pairs
    )


def covers(wide: Feature, narrow: Feature) -> bool:
    """Whether `wide` states every shape that `narrow` states."""
    return all(any(_holds(a, b) for a in boxes(wide)) for b in boxes(narrow))


def _holds(outer: Box, inner: Box) -> bool:
    return len(outer) == len(inner) and all(
        a[0] <= b[0] and b[1] <= a[1] for a, b in zip(outer, inner, strict=True)
    )


def show(feature: Feature | None) -> str:
    """Such as `int32 [1, 1..256]`."""
    if feature is None:
        return "nothing"
    shapes = " | ".join(f"[{', '.join(_axis(*axis) for axis in box)}]" for box in boxes(feature))
    optional = "(optional)" if feature.get("optional") else ""
    return " ".join(filter(None, (feature["dtype"], shapes, optional)))


def show_all(named: Mapping[str, Feature]) -> str:
    return "; ".join(f"{name}: {show(feature)}" for name, feature in named.items())


def _axis(low: float, high: float) -> str:
    return str(low) if low == high else f"{low}..{'' if high == float('inf') else high}"
