"""Each graph's inputs, and a run of calls that share one state."""

from collections.abc import Mapping

import numpy as np

from coreml_model_kit.runtime import require_finite
from mlprogram import Model
from mlprogram.types import Array
from moss_tts_coreml import contract
from moss_tts_coreml.contract import Token

Inputs = dict[str, Array]

_FIRST_TOKENS = (0, Token.AUDIO_ASSISTANT_SLOT)  # for the local steps that follow no code


class Run:
    """A graph with a new state: for one utterance, or one reference."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._state = model.make_state()

    def __call__(self, inputs: Mapping[str, Array], output: str) -> Array:
        """One output, without its batch axis."""
        values = self._model.predict(inputs, state=self._state)[output][0]
        return require_finite(values, f"The {output} of {self._model.path.stem}")


def global_inputs(rows: Array, position: int) -> Inputs:
    """rows: [T, 1 + codebooks], the first of them at `position`."""
    return {contract.INPUT_IDS: _int32(rows), contract.POSITION: _int32(position)}


def local_inputs(hidden: Array, step: int, codes: Array) -> Inputs:
    """hidden: [width]. codes: the frame's, of which those before this step have been chosen."""
    previous = codes[step - 2] if step >= 2 else _FIRST_TOKENS[step]
    return {
        contract.GLOBAL_HIDDEN: hidden[None],
        contract.PREVIOUS_TOKEN: _int32(previous),
        contract.STEP: _int32(step),
    }


def encoder_inputs(audio: Array, frame: int) -> Inputs:
    """audio: [samples per frame, channels]."""
    return {contract.AUDIO: audio.T[None], contract.FRAME: _int32(frame)}


def decoder_inputs(codes: Array, frame: int) -> Inputs:
    """codes: [codebooks]."""
    return {contract.CODES: _int32([codes]), contract.FRAME: _int32(frame)}


def _int32(value: object) -> Array:
    return np.array([value], np.int32)
