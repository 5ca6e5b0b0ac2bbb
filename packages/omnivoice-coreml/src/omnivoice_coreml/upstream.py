"""The checkpoint that `build` converts and `verify` compares with."""

from coreml_model_kit.checkpoint import Upstream
from omnivoice_coreml import stand_in
from omnivoice_coreml.contract import CODEC_FOLDER

_MODEL_FILES = ("*.json", "model*.safetensors")

CHECKPOINT = Upstream(
    repository="k2-fsa/OmniVoice",
    revision="c5fdb5ccb189668d56333f77ba2629f4cd7535f4",
    files=(*_MODEL_FILES, *(f"{CODEC_FOLDER}/{name}" for name in (*_MODEL_FILES, "LICENSE"))),
    write_stand_in=stand_in.write_checkpoint,
)
