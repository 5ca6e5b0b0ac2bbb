"""Calls of the two graphs: a request is padded to a bucket, and the answer cut back."""

from collections.abc import Sequence

import numpy as np

from bundle_spec import Session
from coreml_model_kit.runtime import require_finite
from mlprogram.types import Array
from omnivoice_coreml import contract
from omnivoice_coreml.contract import Bucket
from omnivoice_coreml.runtime.bundle import Settings


def step_inputs(
    bucket: Bucket, text_ids: Sequence[int], voice: Array | None, codes: Array, mask_id: int
) -> dict[str, Array]:
    """`voice` and `codes` are [codebooks, frames]. Each sequence ends where its window does."""
    audio = codes if voice is None else np.concatenate([voice, codes], axis=1)
    first_audio, alone = bucket.cond - audio.shape[1], bucket.length - codes.shape[1]
    first_text = first_audio - len(text_ids)
    ids = np.full((1, len(codes), bucket.length), mask_id, np.int32)
    ids[..., first_text:first_audio] = text_ids
    ids[..., first_audio : bucket.cond] = audio
    ids[..., alone:] = codes
    audio_mask = np.zeros((1, bucket.length), np.float32)
    audio_mask[:, first_audio : bucket.cond] = audio_mask[:, alone:] = 1
    valid = audio_mask.copy()
    valid[:, first_text:first_audio] = 1
    return {contract.INPUT_IDS: ids, contract.AUDIO_MASK: audio_mask, contract.VALID: valid}


def decoder_inputs(length: int, codes: Array) -> dict[str, Array]:
    """`codes` [codebooks, frames], padded on the right to `length`."""
    frames = codes.shape[1]
    return {
        contract.CODES: np.pad(codes, ((0, 0), (0, length - frames)))[None].astype(np.int32),
        contract.FRAME_MASK: (np.arange(length) < frames)[None].astype(np.float32),
    }


class Graphs:
    """It keeps no reference to a model, so the session's `max_loaded` bounds the memory."""

    def __init__(self, session: Session, settings: Settings) -> None:
        self._session, self._settings = session, settings

    def step(
        self, bucket: Bucket, text_ids: Sequence[int], voice: Array | None, codes: Array
    ) -> tuple[Array, Array]:
        """Each cell's best code, and its guided log-probability: [codebooks, frames]."""
        inputs = step_inputs(bucket, text_ids, voice, codes, self._settings.mask_id)
        outputs = self._session.model(contract.STEP, bucket.function).predict(inputs)
        real = np.s_[0, :, -codes.shape[1] :]
        scores = require_finite(outputs[contract.SCORES][real], "The step's scores")
        return outputs[contract.TOKENS][real], scores

    def decode(self, codes: Array, length: int | None = None) -> Array:
        """[codebooks, frames] -> [samples], by the shortest function unless `length` names one."""
        frames = codes.shape[1]
        length = length or next(n for n in self._settings.decoder_frames if n >= frames)
        model = self._session.model(contract.DECODER, contract.decoder_function(length))
        audio = model.predict(decoder_inputs(length, codes))[contract.AUDIO]
        # Checked here, since the conversion to 16 bits would turn NaN into silence.
        return require_finite(audio[0, : frames * self._settings.samples_per_frame], "The audio")
