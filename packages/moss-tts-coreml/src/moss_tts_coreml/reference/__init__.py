"""Both models in plain torch: fp32, whole sequences, no cache. Needs the `verify` extra.

Upstream's own code runs only as remote code, under one version of transformers. The tests hold this
to upstream's recorded outputs, and to mlx-audio's port.
"""

from pathlib import Path

import torch

from moss_tts_coreml.checkpoint import read_codec_weights, read_configs, read_speech_weights
from moss_tts_coreml.reference.codec import Codec
from moss_tts_coreml.reference.speech import SpeechModel

NAME = f"this converter's own port, in torch {torch.__version__.partition('+')[0]} and float32"


def load(speech_folder: Path, codec_folder: Path) -> tuple[SpeechModel, Codec]:
    speech, codec = read_configs(speech_folder, codec_folder)
    return (
        SpeechModel(speech, read_speech_weights(speech_folder, speech), speech_folder),
        Codec(codec, read_codec_weights(codec_folder, codec)),
    )
