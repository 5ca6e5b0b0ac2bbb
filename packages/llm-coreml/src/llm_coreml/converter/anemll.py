"""ANEMLL's layout: the same layers, behind the names and calls of its Swift runtime.

That runtime gives a chunk only positions and one mask. So the graphs look up RoPE's rows, and make
each layer's mask themselves. All the chunks share one state, in which each has its own slots.

The runtime's mask can only hide more. So a sliding window works, minus infinity gives no NaN, and
it does no harm that the Swift runtime shows each step one key too many. File names have no `_lut`
suffix and no family's name, which would make the runtime change its prompts and calls.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bundle_spec import Draft
from coreml_model_kit.converter import (
    Architecture,
    ChunkPackage,
    Function,
    Head,
    HeadPackage,
    Input,
    Recipe,
    State,
    Tensor,
    layers,
    link_outputs,
    link_states,
    save_package,
    scope,
    table_weight,
    where,
)
from coreml_model_kit.llm_names import (
    CACHE,
    EMBEDDING,
    HEAD,
    HIDDEN,
    HIDDEN_OUT,
    MAX_AXIS,
    POSITION,
    TOKEN_EMBEDDING,
    TOKENS,
)
from llm_coreml.contract import Anemll
from llm_coreml.converter.layout import split_layers
from llm_coreml.converter.models import TextModel
from mlprogram import InputError

_LEAST_SLICES = 8  # its own default, which parts of its runtime assume


@dataclass(frozen=True, kw_only=True)
class AnemllLayout:
    context: int
    prefill_length: int
    bits: float
    layers_per_chunk: int | None = None

    def chunks(self, model: Architecture, recipe: Recipe) -> dict[range, list[ChunkPackage]]:
        spans = split_layers(recipe, model.borders, self.layers_per_chunk)
        functions = {
            Anemll.INFER: (1, self.context),
            Anemll.PREFILL: (self.prefill_length, self.context),
        }
        return {
            span: [
                ChunkPackage(
                    name=f"chunk{number}",
                    path=f"{Anemll.PREFIX}_FFN_PF_chunk_{number:02}of{len(spans):02}.mlpackage",
                    role="decode",
                    functions=functions,
                    wrap=partial(self._wrap, model, span, range(spans[-1].stop)),
                )
            ]
            for number, span in enumerate(spans, 1)
        }

    def head(self, vocabulary: int) -> Head:
        slices = max(math.ceil(vocabulary / MAX_AXIS), _LEAST_SLICES)
        package = HeadPackage(path=f"{Anemll.PREFIX}_lm_head.mlpackage", functions={"main": 1})
        outputs = [f"logits{number}" for number in range(1, slices + 1)]
        return Head(packages=[package], bits=self._table_bits, slices=slices, outputs=outputs)

    def write_embedding(self, draft: Draft, model: Architecture) -> None:
        rows = model.weights.rows(TOKENS, np.arange(model.weights.shapes[TOKENS][0]))
        table = table_weight(rows, TOKENS, self._table_bits)
        ids = Input("int32", (1, 1), other_shapes=((1, self.prefill_length),))
        function = Function(
            inputs={Anemll.INPUT_IDS: ids},
            forward=lambda inputs, _: {HIDDEN: layers.embedding(table, inputs[Anemll.INPUT_IDS])},
        )
        path = f"{Anemll.PREFIX}_embeddings.mlpackage"
        save_package(draft.path(path), function, optimize=False)
        draft.add_graph(
            EMBEDDING,
            path,
            role=EMBEDDING,
            compute_units="cpuAndNeuralEngine",
            precision="float16",
            compression="none" if self.bits == 16 else "int8",
        )

    def declare(self, draft: Draft, chunks: int) -> None:
        infer, prefill = (
            [(f"chunk{number}", function) for number in range(1, chunks + 1)]
            for function in (Anemll.INFER, Anemll.PREFILL)
        )
        link_outputs(draft, [(EMBEDDING, "main"), *infer, (HEAD, "main")], Anemll.HIDDEN_OUT)
        link_outputs(draft, [(EMBEDDING, "main"), *prefill], Anemll.HIDDEN_OUT)
        link_states(draft, prefill, infer)

    @property
    def _table_bits(self) -> int:
        return 16 if self.bits == 16 else 8

    def _wrap(self, model: Architecture, span: range, every: range, own: Function) -> Function:
        source = HIDDEN if span.start else TOKEN_EMBEDDING
        _, tokens, _ = own.inputs[source].shape
        assert isinstance(tokens, int)

        def forward(given: Mapping[str, Tensor], states: Mapping[str, State]) -> dict[str, Tensor]:
            inputs = {source: given[HIDDEN], POSITION: given[Anemll.CURRENT_POS]}
            with scope("positions"):
                inputs |= self._by_position(model, own, given)
            earlier = model.states(range(span.start), self.context)
            states[CACHE].first_slot = earlier[CACHE][0]
            hidden = own.forward(inputs, states)[HIDDEN_OUT]
            is_unread = tokens > 1 and span.stop == every.stop  # its runtime makes room for one row
            return {Anemll.HIDDEN_OUT: hidden[:, -1:] if is_unread else hidden}

        inputs = {
            HIDDEN: own.inputs[source],
            Anemll.POSITION_IDS: Input("int32", (tokens,)),
            Anemll.CAUSAL_MASK: Input("fp16", (1, 1, tokens, self.context)),
            Anemll.CURRENT_POS: Input("int32", (1,)),
        }
        return replace(
            own, inputs=inputs, states=model.states(every, self.context), forward=forward
        )

    def _by_position(
        self, model: Architecture, own: Function, given: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """The masks [1, 1, T, context] and RoPE's rows [1, 1, T, size] that these layers take.

        The caller's mask can only hide more. Its minus infinity would make a padding row NaN, and
        the Swift runtime's shows a step one key too many, which is a stale row of the cache.
        """
        positions, inputs = given[Anemll.POSITION_IDS].reshape(1, 1, -1), {}
        keys = positions.like(np.arange(self.context))
        ages = positions.reshape(1, 1, -1, 1) - keys  # in int32, since fp16 counts only to 2048
        causal = where(ages >= 0, given[Anemll.CAUSAL_MASK].maximum(layers.MASKED), layers.MASKED)
        for name, window in model.windows.items():
            if name in own.inputs:
                inputs[name] = where(ages < window, causal, layers.MASKED) if window else causal
        for kind, tables in model.rope_tables(self.context).items():
            for name, table in zip(kind.rotation, tables, strict=True):
                if name in own.inputs:
                    inputs[name] = layers.embedding(table.astype(np.float16), positions)
        return inputs


def check_fit(model: TextModel) -> None:
    if model.has_more_tables or model.has_logit_cap:
        lacking = "table for each layer" if model.has_more_tables else "cap on logits"
        raise InputError(
            f"--layout anemll cannot hold this {model.model_type}: "
            f"ANEMLL's runtime has no {lacking}."
        )
