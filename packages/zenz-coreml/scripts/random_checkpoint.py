"""Writes a random checkpoint of zenz-v3.1-small's size, with the stand-in's tokenizer.

It shows a build's sizes, time and memory, and converts nothing.
"""

import argparse
import json
from pathlib import Path

from coreml_model_kit.checkpoint.random import write_random_safetensors
from zenz_coreml import stand_in
from zenz_coreml.converter.checkpoint import Config

SIZES = {"n_layer": 12, "n_head": 12, "n_embd": 768, "n_positions": 1024, "vocab_size": 6000}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True)
    stand_in.write_checkpoint(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2", **SIZES}))
    shapes = {f"transformer.{n}": shape for n, shape in Config.read(folder).tensor_shapes().items()}
    write_random_safetensors(folder / "model.safetensors", shapes, dtype="BF16")


if __name__ == "__main__":
    main()
