"""Writes chunks for each role and context, and a head, and declares how they fit together."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bundle_spec import Draft
from bundle_spec.spec import Bucket, Dimension
from coreml_model_kit.converter.compression.recipe import Recipe
from coreml_model_kit.converter.graph.package import Function, save_package
from coreml_model_kit.converter.llm.calibration import Compressor
from coreml_model_kit.converter.llm.head import head_function
from coreml_model_kit.converter.llm.links import Stage, axes, link_outputs, link_states
from coreml_model_kit.defaults import CacheWrite
from coreml_model_kit.llm_names import CACHE, HEAD, KINDS, LM_HEAD, MAX_AXIS, Role

CHUNK_BYTES = 0.95e9  # an iPhone's Neural Engine takes 1 GB, with the program and the scales

_log = logging.getLogger(__name__)

Chains = dict[tuple[Role, int], list[Stage]]
"""For each role and context, the graphs and functions that a call goes through."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    contexts: Sequence[int]
    prefill_length: int
    bits: float
    separate: bool
    cache_write: CacheWrite = "slice"

    def tokens(self, role: Role) -> int:
        return 1 if role == "decode" else self.prefill_length


def write_packages(
    draft: Draft,
    compressor: Compressor,
    layout: Layout,
    make_chunk: Callable[[range], Callable[[int, int], Function]],
) -> Chains:
    """`make_chunk` takes some layers, and gives their function for any tokens and context."""
    chains: Chains = defaultdict(list)
    recipe = compressor.recipe
    roles: tuple[Role, ...] = ("decode", "prefill")
    keys = [(role, context) for context in layout.contexts for role in roles]
    for number, span in enumerate(_split_layers(recipe), 1):
        _log.info("Writing chunk %d: layers %d to %d", number, span[0], span[-1])
        chunk, name = make_chunk(span), f"chunk{number}"
        functions = {}
        for role, context in keys:
            function, label = chunk(layout.tokens(role), context), f"{role}_{context}"
            if layout.separate:
                _save(draft, layout, f"{name}_{label}", role, function, recipe.label)
            chains[role, context] += [
                (f"{name}_{label}", "main") if layout.separate else (name, label)
            ]
            functions[label] = function
        if not layout.separate:
            _save(draft, layout, name, "decode", functions, recipe.label)
        del chunk, function, functions  # before the next chunk's matrices are read

    _log.info("Writing the head")
    size = compressor.weights.shapes[LM_HEAD][0]
    count = math.ceil(size / MAX_AXIS)
    rows = np.arange(count * math.ceil(size / count)).clip(max=size - 1)
    head = compressor.head(rows)
    heads = {str(r): head_function(head, tokens=layout.tokens(r), slices=count) for r in roles}
    form = "none" if layout.bits == 16 else "int8"
    _save(draft, layout, HEAD, HEAD, heads["decode"] if layout.separate else heads, form)
    compressor.record(draft)

    masks = [kind.mask for kind in KINDS]
    for (role, context), chain in chains.items():
        last = [(HEAD, role)] if not layout.separate else [(HEAD, "main")] * (role == "decode")
        link_outputs(draft, chain + last)
        if role == "prefill":
            link_states(draft, chain, chains["decode", context])
        for stage in chain:
            spans = axes(draft, [stage], masks, 3) + axes(draft, [stage], [CACHE], 2)
            dimensions = {
                "context": Dimension(value=context, places=spans),
                "tokens": Dimension(
                    value=layout.tokens(role), places=axes(draft, [stage], masks, 2)
                ),
            }
            bucket = Bucket(graph=stage[0], function=stage[1], dimensions=dimensions)
            draft.manifest.setdefault("buckets", []).append(bucket)
    return chains


def _split_layers(recipe: Recipe) -> list[range]:
    """The fewest chunks that each stay under the limit, as even as can be."""
    sizes = Counter[str]()
    for name in recipe.shapes:
        sizes[name.split(".")[1]] += recipe.size(name)
    count = math.ceil(len(sizes) / max(CHUNK_BYTES // max(sizes.values()), 1))
    return [range(part[0], part[-1] + 1) for part in np.array_split(range(len(sizes)), count)]


def _save(
    draft: Draft,
    layout: Layout,
    name: str,
    role: str,
    functions: Function | Mapping[str, Function],
    form: str,
) -> None:
    path = draft.path(f"{name}.mlpackage")
    save_package(path, functions, optimize=False, cache_write=layout.cache_write)
    draft.add_graph(
        name,
        f"{name}.mlpackage",
        role=role,
        compute_units="cpuAndNeuralEngine",
        precision="float16",
        compression=form,
    )
