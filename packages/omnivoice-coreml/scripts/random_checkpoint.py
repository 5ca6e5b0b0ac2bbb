"""Write a random checkpoint with the names and shapes of k2-fsa/OmniVoice: 3.3 GB.

    python packages/omnivoice-coreml/scripts/random_checkpoint.py FOLDER

It is for measuring time, memory and size. Its tokenizer is the stand-in's, which needs several
times as many tokens for a text; pass --tokenizer to time real prompts.
"""

import argparse
import shutil
from pathlib import Path

from omnivoice_coreml import contract, stand_in

REAL = stand_in.Sizes(
    llm={
        "vocab_size": 151_676,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    dac={"hidden_size": 256, "encoder_hidden_size": 64, "decoder_hidden_size": 1024},
    hubert={
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "conv_dim": [512] * 7,
        "num_conv_pos_embeddings": 128,
        "num_conv_pos_embedding_groups": 16,
    },
    codebook_dim=64,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", type=Path, help="upstream's tokenizer.json")
    arguments = parser.parse_args()
    stand_in.write_checkpoint(arguments.folder, REAL)
    if arguments.tokenizer:
        shutil.copyfile(arguments.tokenizer, arguments.folder / contract.TOKENIZER)


if __name__ == "__main__":
    main()
