"""The checkpoint that `build` converts and `verify` compares with."""

from coreml_model_kit.checkpoint import Upstream
from zenz_coreml import stand_in

CHECKPOINT = Upstream(
    repository="Miwa-Keita/zenz-v3.1-small",
    revision="344612e331bf3ba752a9bfef6633c93c6b933ebb",
    files=("*.json", "merges.txt", "model*.safetensors", "README.md"),
    write_stand_in=stand_in.write_checkpoint,
)
