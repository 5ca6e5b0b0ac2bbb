"""Writes a language model's chunks and its head, in the packages that a layout asks for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from bundle_spec import Draft
from bundle_spec.progress import progress
from coreml_model_kit.converter.compression.forms import form_name
from coreml_model_kit.converter.graph.package import Function, save_package
from coreml_model_kit.converter.llm.calibration import Compressor
from coreml_model_kit.converter.llm.chunks import Chunk
from coreml_model_kit.converter.llm.head import head_function, split_head_function
from coreml_model_kit.converter.llm.tied import TokenMap, declare_table
from coreml_model_kit.defaults import CacheWrite
from coreml_model_kit.llm_names import HEAD, LM_HEAD


@dataclass(frozen=True, kw_only=True)
class ChunkPackage:
    """`functions` has the tokens and the context of each. A lone one is named "main".

    `wrap` gives a function the inputs and outputs that somebody else's runtime expects.
    """

    name: str
    path: str
    role: str
    functions: Mapping[str, tuple[int, int]]
    wrap: Callable[[Function], Function] = lambda function: function


@dataclass(frozen=True, kw_only=True)
class HeadPackage:
    """`functions` has the tokens of each."""

    name: str = HEAD
    path: str
    functions: Mapping[str, int]


@dataclass(frozen=True, kw_only=True)
class Head:
    """The logits come in `slices` of equal length: in one output, or one under each of
    `outputs`. With `is_table`, an app reads the token table from the head's weights."""

    packages: Sequence[HeadPackage]
    bits: int
    slices: int = 1
    outputs: Sequence[str] = ()
    is_table: bool = False


def write_packages(
    draft: Draft,
    compressor: Compressor,
    chunks: Mapping[range, Sequence[ChunkPackage]],
    head: Head,
    cache_write: CacheWrite,
) -> None:
    """`chunks` has the packages for each run of layers. Only one run is in memory at a time."""

    def save(name: str, path: str, role: str, functions: dict[str, Function], form: str) -> None:
        # The passes would only merge a few index vectors, and would take most of the time.
        written = functions.get("main") or functions
        save_package(draft.path(path), written, optimize=False, cache_write=cache_write)
        draft.add_graph(
            name,
            path,
            role=role,
            compute_units="cpuAndNeuralEngine",
            precision="float16",
            compression=form,
        )
        advance()

    size = compressor.architecture.weights.shapes[LM_HEAD][0]
    rows = np.arange(size + -size % head.slices).clip(max=size - 1)  # the last row fills up
    weight = compressor.head(rows, head.bits, copies=len(head.packages))
    token_map = TokenMap.of(compressor.architecture, weight) if head.is_table else None

    count = sum(map(len, chunks.values())) + len(head.packages)
    with progress("Writing packages", count) as advance:
        for layers, packages in chunks.items():
            matrix = partial(compressor.matrix, copies=len(packages))
            chunk = Chunk(compressor.architecture, layers, matrix, token_map)
            for each in packages:
                functions = {
                    name: each.wrap(chunk.function(*sizes))
                    for name, sizes in each.functions.items()
                }
                save(each.name, each.path, each.role, functions, compressor.recipe.label)
            del chunk, functions  # before the next chunk's matrices are read

        form = "none" if head.bits == 16 else form_name(weight)
        for package in head.packages:
            functions = {
                name: split_head_function(weight, head.outputs, size)
                if head.outputs
                else head_function(weight, tokens=tokens, slices=head.slices)
                for name, tokens in package.functions.items()
            }
            save(package.name, package.path, HEAD, functions, form)
    if head.is_table:
        declare_table(draft, weight, head.slices, size)
    compressor.record(draft)
