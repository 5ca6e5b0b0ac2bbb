"""Which packages a chat model's bundle has, and how `bundle.json` says that they fit together."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bundle_spec import Draft
from bundle_spec.spec import Bucket, Dimension
from coreml_model_kit.converter import (
    ChunkPackage,
    HeadPackage,
    Recipe,
    axes,
    link_outputs,
    link_states,
)
from coreml_model_kit.llm_names import CACHE, HEAD, KINDS, MAX_AXIS, Role

CHUNK_BYTES = 0.95e9  # an iPhone's Neural Engine takes 1 GB, with the program and the scales
_ROLES: tuple[Role, ...] = ("decode", "prefill")

Chains = dict[tuple[Role, int], list[tuple[str, str]]]
"""For each role and context, the graphs and functions that a call goes through."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A chunk has a function for each role and context. With `separate`, each is a package."""

    contexts: Sequence[int]
    prefill_length: int
    bits: float
    separate: bool

    def tokens(self, role: Role) -> int:
        return 1 if role == "decode" else self.prefill_length

    def chunks(self, recipe: Recipe) -> dict[range, list[ChunkPackage]]:
        spans = enumerate(_split_layers(recipe), 1)
        return {layers: self._packages(number) for number, layers in spans}

    def head(self, vocabulary: int) -> HeadPackage:
        """It has 8 bits at any narrower width: no matrix loses more for each byte saved."""
        functions = {"main": 1} if self.separate else {str(r): self.tokens(r) for r in _ROLES}
        return HeadPackage(
            path=f"{HEAD}.mlpackage",
            bits=16 if self.bits == 16 else 8,
            functions=functions,
            slices=math.ceil(vocabulary / MAX_AXIS),
        )

    def chains(self, chunks: int) -> Chains:
        return {
            (role, context): [self._stage(number, role, context) for number in range(1, chunks + 1)]
            for context in self.contexts
            for role in _ROLES
        }

    def declare(self, draft: Draft, chains: Chains) -> None:
        masks = [kind.mask for kind in KINDS]
        for (role, context), chain in chains.items():
            if not self.separate:
                link_outputs(draft, [*chain, (HEAD, role)])
            else:
                link_outputs(draft, [*chain, (HEAD, "main")] if role == "decode" else chain)
            if role == "prefill":
                link_states(draft, chain, chains["decode", context])
            for stage in chain:
                spans = axes(draft, [stage], masks, 3) + axes(draft, [stage], [CACHE], 2)
                rows = axes(draft, [stage], masks, 2)
                dimensions = {
                    "context": Dimension(value=context, places=spans),
                    "tokens": Dimension(value=self.tokens(role), places=rows),
                }
                bucket = Bucket(graph=stage[0], function=stage[1], dimensions=dimensions)
                draft.manifest.setdefault("buckets", []).append(bucket)

    def _stage(self, number: int, role: Role, context: int) -> tuple[str, str]:
        chunk, function = f"chunk{number}", f"{role}_{context}"
        return (f"{chunk}_{function}", "main") if self.separate else (chunk, function)

    def _packages(self, number: int) -> list[ChunkPackage]:
        roles, functions = dict[str, Role](), dict[str, dict[str, tuple[int, int]]]()
        for context in self.contexts:
            for role in _ROLES:
                graph, function = self._stage(number, role, context)
                roles.setdefault(graph, role)
                functions.setdefault(graph, {})[function] = self.tokens(role), context
        return [
            ChunkPackage(name=name, path=f"{name}.mlpackage", role=role, functions=functions[name])
            for name, role in roles.items()
        ]


def _split_layers(recipe: Recipe) -> list[range]:
    """The fewest chunks that each stay under the limit, as even as can be."""
    sizes = Counter[str]()
    for name in recipe.shapes:
        sizes[name.split(".")[1]] += recipe.size(name)
    count = math.ceil(len(sizes) / max(CHUNK_BYTES // max(sizes.values()), 1))
    return [range(part[0], part[-1] + 1) for part in np.array_split(range(len(sizes)), count)]
