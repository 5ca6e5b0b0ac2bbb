"""Which packages a chat model's bundle has, and how `bundle.json` says that they fit together."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bundle_spec import Draft
from bundle_spec.spec import Bucket, Dimension
from coreml_model_kit.converter import (
    Architecture,
    ChunkPackage,
    Head,
    HeadPackage,
    Recipe,
    axes,
    link_outputs,
    link_states,
)
from coreml_model_kit.llm_names import CACHE, HEAD, KINDS, MAX_AXIS, Role

CHUNK_BYTES = 0.95e9  # an iPhone's Neural Engine takes 1 GB, with the program and the scales
_SURE_LAYERS = 14  # https://github.com/john-rocky/CoreML-LLM
_BY_POSITION = (CACHE, *(name for kind in KINDS for name in (kind.cache, *kind.shared)))

_log = logging.getLogger(__name__)


class Call(NamedTuple):
    """One way through the chunks. A wide call is a decode call of several `tokens`."""

    role: Role
    context: int
    tokens: int

    @property
    def is_wide(self) -> bool:
        return self.role == "decode" and self.tokens > 1

    @property
    def suffix(self) -> str:
        return f"_t{self.tokens}" if self.is_wide else ""


Chains = dict[Call, list[tuple[str, str]]]
"""The graphs and functions that each call goes through."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A chunk has a function for each call. With `separate`, each is a package."""

    contexts: Sequence[int]
    prefill_length: int
    wide: Sequence[int]
    bits: float
    separate: bool
    layers_per_chunk: int | None = None

    @property
    def calls(self) -> list[Call]:
        calls = []
        for context in self.contexts:
            calls += [Call("decode", context, 1), Call("prefill", context, self.prefill_length)]
        return calls + [Call("decode", each, rows) for each in self.contexts for rows in self.wide]

    def chunks(self, model: Architecture, recipe: Recipe) -> dict[range, list[ChunkPackage]]:
        spans = split_layers(recipe, model.borders, self.layers_per_chunk)
        return {layers: self._packages(number) for number, layers in enumerate(spans, 1)}

    def head(self, vocabulary: int, *, is_table: bool) -> Head:
        """`bits` is of the layers alone, so below 16 the head has 8. Only a size narrows it."""
        functions = defaultdict[str, dict[str, int]](dict)
        for call in self.calls:
            if stage := self.head_stage(call):
                functions[stage[0]][stage[1]] = call.tokens
        packages = [
            HeadPackage(name=name, path=f"{name}.mlpackage", functions=each)
            for name, each in functions.items()
        ]
        bits = 16 if self.bits == 16 else 8
        slices = math.ceil(vocabulary / MAX_AXIS)
        return Head(packages=packages, bits=bits, slices=slices, is_table=is_table)

    def head_stage(self, call: Call) -> tuple[str, str] | None:
        if not self.separate:
            return HEAD, call.role + call.suffix
        return (HEAD + call.suffix, "main") if call.role == "decode" else None

    def chains(self, chunks: int) -> Chains:
        numbers = range(1, chunks + 1)
        return {call: [self._stage(number, call) for number in numbers] for call in self.calls}

    def declare(self, draft: Draft, model: Architecture, chains: Chains) -> None:
        masks, earlier = model.windows, defaultdict[int, list[Call]](list)
        for call, chain in chains.items():
            head = self.head_stage(call)
            link_outputs(draft, [*chain, head] if head else chain)
            for other in earlier[call.context]:
                link_states(draft, chain, chains[other])
            earlier[call.context].append(call)
            for stage in chain:
                spans = axes(draft, [stage], masks, 3) + axes(draft, [stage], _BY_POSITION, 2)
                dimensions = {
                    "context": Dimension(value=call.context, places=spans),
                    "tokens": Dimension(value=call.tokens, places=axes(draft, [stage], masks, 2)),
                }
                bucket = Bucket(graph=stage[0], function=stage[1], dimensions=dimensions)
                draft.manifest.setdefault("buckets", []).append(bucket)

    def _stage(self, number: int, call: Call) -> tuple[str, str]:
        chunk, function = f"chunk{number}", f"{call.role}_{call.context}{call.suffix}"
        return (f"{chunk}_{function}", "main") if self.separate else (chunk, function)

    def _packages(self, number: int) -> list[ChunkPackage]:
        roles, functions = dict[str, Role](), defaultdict[str, dict[str, tuple[int, int]]](dict)
        for call in self.calls:
            graph, function = self._stage(number, call)
            roles.setdefault(graph, call.role)
            functions[graph][function] = call.tokens, call.context
        return [
            ChunkPackage(name=name, path=f"{name}.mlpackage", role=role, functions=functions[name])
            for name, role in roles.items()
        ]


def split_layers(recipe: Recipe, borders: Collection[int], most: int | None) -> list[range]:
    """The fewest chunks that each stay under the limits, as even as can be."""
    sizes = Counter[int]()
    for name in recipe.shapes:  # a matrix outside the layers is the embedding's
        sizes[int(name.split(".")[1]) if name.startswith("layers.") else 0] += recipe.size(name)
    spans = []
    for start, stop in pairwise(sorted({0, *borders, len(sizes)})):
        layers = range(start, stop)
        fitting = max(CHUNK_BYTES // max(sizes[layer] for layer in layers), 1)
        count = math.ceil(len(layers) / min(fitting, most or fitting))
        spans += [range(part[0], part[-1] + 1) for part in np.array_split(layers, count)]
    if (longest := max(map(len, spans))) > _SURE_LAYERS:
        _log.info(
            "Note: a chunk has %d layers. Chunks of 28 ship, but one report has a device's "
            "compiler hang from %d. If the first load never ends, build with "
            "--layers-per-chunk %d.",
            longest,
            _SURE_LAYERS + 1,
            _SURE_LAYERS,
        )
    return spans
