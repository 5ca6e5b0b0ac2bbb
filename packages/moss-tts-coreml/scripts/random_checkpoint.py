"""Writes random checkpoints at the real size, in the real formats, to FOLDER/tts and FOLDER/codec.

They are for measuring time, memory and package sizes. What they say is noise.
"""

import argparse
from pathlib import Path

import torch
from safetensors.torch import load_file

from moss_tts_coreml import stand_in
from moss_tts_coreml.checkpoint import read_configs
from moss_tts_coreml.stand_in.configs import REAL


def write_checkpoints(folder: Path, seed: int = 0) -> None:
    speech, codec = folder / "tts", folder / "codec"
    stand_in.write_checkpoint(speech, REAL, seed)
    stand_in.write_codec(codec, REAL, seed)

    # Upstream's speech model is a bfloat16 pickle that lists its tied heads too.
    stored = speech / "model.safetensors"
    tensors = {name: each.bfloat16().clone() for name, each in load_file(stored).items()}
    config, _ = read_configs(speech, codec)
    tensors |= {head: tensors[table] for head, table in config.tied_heads.items()}
    torch.save(tensors, speech / "pytorch_model.bin")
    stored.unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    write_checkpoints(**vars(parser.parse_args()))
