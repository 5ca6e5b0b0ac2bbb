"""Upstream's post-processing, done part by part so that audio can be played as it is made."""

import numpy as np

from coreml_model_kit.runtime import SpeechError
from mlprogram.types import Array
from omnivoice_coreml.runtime import silence

NORMAL_RMS = 0.1
"""A quieter recording is raised to this before it is encoded, and its speech lowered again."""

_PEAK_WITHOUT_VOICE = 0.5
_PAUSE_BLOCKS, _EDGE_BLOCKS = 50, 10


class Finisher:
    """Joins parts, shortens pauses, sets the level, and fades and pads both ends.

    The pieces that it returns add up to what upstream makes of the whole. The one exception is
    the level without a voice, which comes from the first piece's peak, as the rest is yet unknown.
    """

    def __init__(self, rate: int, voice_rms: float | None) -> None:
        self._rate = rate
        self._fade = rate // 10  # also the gap between parts, and the padding
        self._has_voice = voice_rms is not None
        self._gain = 1.0 if voice_rms is None else min(voice_rms / NORMAL_RMS, 1.0)
        self._held = silence.to_blocks(np.zeros(0), rate)
        self._added = 0
        self._has_begun = False

    def add(self, audio: Array, *, is_last: bool) -> Array:
        """From the next part's samples to those that are now final. About 0.5 s is held back."""
        self._added += 1
        audio = _faded(audio, self._fade if self._added > 1 else 0, 0 if is_last else self._fade)
        audio = np.pad(audio, (0, 0 if is_last else self._fade))
        blocks = np.concatenate([self._held, silence.to_blocks(audio, self._rate)])
        cut = len(blocks) if is_last else silence.last_safe_cut(blocks, _PAUSE_BLOCKS)
        self._held = blocks[cut:]
        return self._finish(blocks[:cut], is_last) if cut else np.zeros(0, np.float32)

    def _finish(self, blocks: Array, is_last: bool) -> Array:
        is_first, self._has_begun = not self._has_begun, True
        blocks = silence.trim(
            silence.shorten_pauses(blocks, _PAUSE_BLOCKS),
            lead=_EDGE_BLOCKS if is_first else None,
            trail=_EDGE_BLOCKS if is_last else None,
        )
        if not len(blocks):
            raise SpeechError("The model made only silence. Try another --seed.")
        audio = silence.from_blocks(blocks)
        if not self._has_voice:
            peak = float(np.abs(audio).max())
            self._gain = _PEAK_WITHOUT_VOICE / peak if is_first else min(self._gain, 1 / peak)
        fade = min(self._fade, len(audio) // 2) if is_first and is_last else self._fade
        audio = _faded(audio * self._gain, fade if is_first else 0, fade if is_last else 0)
        return np.pad(audio, (self._fade if is_first else 0, self._fade if is_last else 0))


def _faded(audio: Array, rise: int, fall: int) -> Array:
    """A copy, with linear fades of up to this many samples."""
    audio, rise, fall = audio.astype(np.float32), min(rise, len(audio)), min(fall, len(audio))
    audio[:rise] *= np.linspace(0, 1, rise, dtype=np.float32)
    audio[len(audio) - fall :] *= np.linspace(1, 0, fall, dtype=np.float32)
    return audio
