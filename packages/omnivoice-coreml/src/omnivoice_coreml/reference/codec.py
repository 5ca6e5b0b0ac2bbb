"""The Higgs Audio 2 tokenizer, as transformers has it."""

from pathlib import Path

import numpy as np
import torch
import transformers

from coreml_model_kit.checkpoint import Tensors, read_config
from coreml_model_kit.errors import CheckpointError
from mlprogram.types import Array
from omnivoice_coreml.contract import CODEC_FOLDER
from omnivoice_coreml.reference.torchaudio_double import import_without_torchaudio

NAME = f"transformers {transformers.__version__} HiggsAudioV2TokenizerModel in float32"

_MODULE = "transformers.models.higgs_audio_v2_tokenizer.modeling_higgs_audio_v2_tokenizer"


class Codec:
    def __init__(self, checkpoint: Path) -> None:
        folder = checkpoint / CODEC_FOLDER
        # Read first for their errors, which name the cause.
        read_config(folder, "higgs_audio_v2_tokenizer")
        Tensors(folder)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        kind = import_without_torchaudio(_MODULE).HiggsAudioV2TokenizerModel
        model, loading = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
        if loading["missing_keys"]:  # transformers would make up random weights
            raise CheckpointError(f"{folder}: it lacks the tensor {min(loading['missing_keys'])}.")
        self.model = model.eval().requires_grad_(False)

    def encode(self, audio: Array) -> Array:
        """Whole frames of samples -> int32 [codebooks, frames]."""
        codes = self.model.encode(torch.tensor(audio)[None, None]).audio_codes
        return codes[0].numpy().astype(np.int32)

    def decode(self, codes: Array) -> Array:
        """[codebooks, frames] -> [samples]."""
        return self.model.decode(torch.tensor(codes).long()[None]).audio_values[0, 0].numpy()
