"""The checkpoints that `build` converts and `verify` compares with."""

from coreml_model_kit.checkpoint import Upstream
from moss_tts_coreml import stand_in

CHECKPOINT = Upstream(
    repository="OpenMOSS-Team/MOSS-TTS-Nano-100M",
    revision="44502f80dbf9743528fa921cc544d662c685ebec",
    files=("config.json", "tokenizer.model", "pytorch_model.bin", "model*.safetensors*"),
    write_stand_in=stand_in.write_checkpoint,
)
CODEC = Upstream(
    role="codec",
    repository="OpenMOSS-Team/MOSS-Audio-Tokenizer-Nano",
    revision="6aa02b01e445cc585582cf0ba480bc3ea6c8dd68",
    files=("config.json", "model*.safetensors*"),
    write_stand_in=stand_in.write_codec,
)
