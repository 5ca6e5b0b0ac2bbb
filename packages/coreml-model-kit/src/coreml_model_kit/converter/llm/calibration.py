"""Compresses a language model a block at a time, on the inputs that each matrix gets from texts."""

import hashlib
from collections.abc import Mapping
from functools import partial

import numpy as np

from bundle_spec import Draft
from coreml_model_kit.converter.compression.forms import Matrix, to_dense
from coreml_model_kit.converter.compression.gptq import Inputs
from coreml_model_kit.converter.compression.journal import Arrays, Carried, Journal
from coreml_model_kit.converter.compression.recipe import USUAL_NARROWEST, Recipe, SizedRecipe
from coreml_model_kit.converter.compression.rounding import compress
from coreml_model_kit.converter.llm.architecture import Architecture, Block
from coreml_model_kit.converter.llm.fitting import round_alone, round_in_turn
from coreml_model_kit.converter.llm.forward import Forward
from coreml_model_kit.converter.llm.head import head_weight
from coreml_model_kit.converter.llm.own_texts import successors, write_texts
from coreml_model_kit.converter.llm.sensitivity import Sensitivity
from coreml_model_kit.llm_names import CALIBRATION_IDS, LM_HEAD, SUCCESSORS
from mlprogram.types import Array

_HELD_OUT = 2  # texts, to measure sensitivity on
_ENOUGH_AT_8_BITS = 24  # texts; errors so small gain little from more, which take twice as long
_SURVEYED = 24  # texts, for the trial rounding whose harm is measured
_LEFT_BY_FITTING = 0.6  # of a layer's harm in that trial. The head has no such step to gain from
_FEWEST_TEXTS = 48
_SAMPLES_PER_INPUT = 10  # of the widest matrix
_MOST_SAMPLES = 2**27  # values of one matrix's inputs, of which a block holds several
_MOST_SUCCESSORS = 2**16  # 1 MB
_SIDECAR_SHARE = 0.0025  # of a size, for own texts and successors. Each 0.01 adds 5% to the KL
_SUCCESSOR_BYTES = 16


class Compressor:
    """Serves a model's matrices in their stored forms. Until it is calibrated, it simply rounds.

    `is_tied` says that the head will serve as the token table too.
    """

    def __init__(
        self, architecture: Architecture, recipe: Recipe, journal: Journal, *, is_tied: bool = False
    ) -> None:
        self.architecture, self.recipe = architecture, recipe
        self.copies: dict[str, int] = {}  # for each matrix served, the packages that hold it
        self.hidden: Array | None = None  # samples of the head's input
        self._forward, self._journal, self._is_tied = Forward(architecture), journal, is_tied
        self._calibration: Mapping[str, object] | None = None
        self._sidecars: dict[str, Array] = {}
        self._is_fitted = False

    def matrix(self, name: str, copies: int = 1) -> Matrix:
        self.copies[name] = copies
        if self._is_fitted:
            return self.recipe.note(name, self._journal.matrix(name))
        return self.recipe.store(name, self.architecture.matrix(name), block=self._block(name))

    def head(self, rows: Array, bits: int, copies: int = 1) -> Matrix:
        """It has `bits`, unless the recipe gives it a width."""
        self.copies[LM_HEAD], chosen = copies, self.recipe.widths.get(LM_HEAD)
        blocks = self.architecture.weights.rows(LM_HEAD, rows)
        weight = head_weight(blocks, chosen or bits, self.hidden, as_palette=(chosen or 8) < 8)
        return self.recipe.note(LM_HEAD, weight)

    def calibrate_on_own_texts(self, prompts: Array, known: int) -> None:
        """The arguments are as for `write_texts`. A prompt may be continued several times."""
        if self.recipe.is_narrow:
            prompts = np.resize(prompts, (self._count(prompts), prompts.shape[1]))
        written = write_texts(self._forward, self._enough(prompts), known, self._journal)
        self._keep(written)
        self.calibrate(written["ids"], "self")

    def calibrate(self, ids: Array, source: str, *, head_only: bool = False) -> None:
        """On texts [texts, T], or on as many of them as are worth their time."""
        forward, ids = self._forward, self._enough(ids)
        digest = hashlib.sha256(ids.astype("<i4").tobytes()).hexdigest()
        self._calibration = {"source": source, "tokens": ids.size, "sha256": digest}
        if self.recipe.has_choices and not head_only:
            measured = self._journal.once("sensitivity", partial(self._survey, ids))
            shares = dict.fromkeys(measured, _LEFT_BY_FITTING) | {LM_HEAD: 1.0}
            self.recipe.choose({name: float(kl) * shares[name] for name, kl in measured.items()})

        def advance(block: Block, state: Carried) -> Carried:
            exact = state["exact"]
            if head_only:
                return {"exact": forward.run(block, exact, forward.multiply)}
            if not self.recipe.is_narrow:
                return {"exact": round_alone(forward, block, exact, self._round)}
            rounded = state.get("rounded", exact)
            exact, rounded = round_in_turn(forward, block, exact, rounded, self._round)
            return {"exact": exact, "rounded": rounded}

        state = self._journal.sweep(
            "Calibrating blocks", forward.blocks, lambda: {"exact": forward.begin(ids)}, advance
        )
        self.hidden, self._is_fitted = forward.finish(state["exact"]), not head_only

    def record(self, draft: Draft) -> None:
        """The model's own texts go into the bundle. A person's file leaves only its digest."""
        self.recipe.record(draft, self._calibration)
        for path, values in self._sidecars.items():
            if values.size:
                draft.add_sidecar(path, values)

    def _keep(self, written: Arrays) -> None:
        """Under a size, they get a small share of it, and none that the matrices need."""
        ids, recipe, most = written["ids"].astype(np.int32), self.recipe, _MOST_SUCCESSORS
        if isinstance(recipe, SizedRecipe):
            spare = min(int(_SIDECAR_SHARE * recipe.limit), recipe.room - recipe.least)
            ids = ids if ids.nbytes <= spare else ids[:0]
            most = min((spare - ids.nbytes) // _SUCCESSOR_BYTES, most)
        self._sidecars = {CALIBRATION_IDS: ids, SUCCESSORS: successors(written, most)}
        if isinstance(recipe, SizedRecipe):
            recipe.room -= sum(each.nbytes for each in self._sidecars.values())

    def _count(self, texts: Array) -> int:
        """How many such texts to calibrate on below 8 bits. A wider matrix needs more samples."""
        widest = max(map(max, self.architecture.matrices.values()))
        tokens = min(_SAMPLES_PER_INPUT * widest, _MOST_SAMPLES // widest)
        return max(tokens // texts.shape[1], _FEWEST_TEXTS)

    def _enough(self, texts: Array) -> Array:
        if self.recipe.is_narrow:
            return _spread(texts, self._count(texts))
        return texts[:: max(len(texts) // _ENOUGH_AT_8_BITS, 1)]

    def _block(self, name: str) -> int:
        """A spike lies in one column, whose errors GPTQ can make up for only once it is spread."""
        is_rotated = self.recipe.is_narrow or name in self.architecture.spiky
        return self.architecture.input_block(name) if is_rotated else 1

    def _round(self, name: str, weight: Array, inputs: Inputs, shortfall: Array | None) -> Matrix:
        bits, block = self.recipe.widths[name], self._block(name)
        matrix = compress(weight, bits, inputs, block=block, shortfall=shortfall, name=name)
        self._journal.save_matrix(name, matrix)
        return matrix

    def _survey(self, ids: Array) -> Arrays:
        """The KL that each matrix adds at 4 bits. Widths must be known before any is fitted."""
        forward, sensitivity = self._forward, Sensitivity(self._forward, ids[-_HELD_OUT:])

        def begin() -> Carried:
            exact = forward.begin(_spread(ids[:-_HELD_OUT], _SURVEYED))
            return {"exact": exact, "held out": sensitivity.streams}

        def advance(block: Block, state: Carried) -> Carried:
            weights, rounded = dict[str, Array](), dict[str, Array]()

            def round(name: str, weight: Array, inputs: Inputs, _: Array | None) -> Matrix:
                size = self._block(name)
                matrix = compress(weight, USUAL_NARROWEST, inputs, block=size, name=name)
                weights[name], rounded[name] = weight, to_dense(matrix)
                return matrix

            exact = round_alone(forward, block, state["exact"], round)
            sensitivity.streams, sensitivity.shares = state["held out"], state.get("shares", {})
            sensitivity.add(block, weights, rounded)
            return {"exact": exact, "held out": sensitivity.streams, "shares": sensitivity.shares}

        state = self._journal.sweep("Measuring sensitivity", forward.blocks, begin, advance)
        sensitivity.streams, sensitivity.shares = state["held out"], state["shares"]
        head = None
        if LM_HEAD in self.recipe.widths:
            source = self.architecture.weights
            rows = source.rows(LM_HEAD, np.arange(source.shapes[LM_HEAD][0]))
            head = head_weight(
                rows, USUAL_NARROWEST, forward.finish(state["exact"]), as_palette=True
            )
        measured = sensitivity.measure(head, is_table=self._is_tied)
        return {name: np.array(kl) for name, kl in measured.items()}


def _spread(texts: Array, most: int) -> Array:
    return texts[np.linspace(0, len(texts) - 1, min(most, len(texts))).round().astype(int)]
