"""llama.cpp, and GPT-2 in its file format."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np

from benchmarks.rows import MissingError
from benchmarks.workers import in_new_process
from benchmarks.workspace import Workspace, appearing_whole, run


def find_benchmark(workspace: Workspace) -> Path:
    """`llama-bench` from the PATH, else from conda-forge if micromamba is here to install it."""
    prefix = workspace.root / "llama.cpp"
    program = Path(shutil.which("llama-bench") or prefix / "bin" / "llama-bench")
    if not program.exists():
        try:
            channel = ("--channel", "conda-forge", "--override-channels")
            run("micromamba", "create", "--yes", "--prefix", prefix, *channel, "llama.cpp=*=cpu*")
        except (OSError, subprocess.CalledProcessError) as error:
            raise MissingError(f"put llama-bench or micromamba on the PATH ({error})") from error
    return program


def write_gpt2(workspace: Workspace, kind: str) -> Path:
    """Matrices as `kind`, the rest as fp32, and no tokenizer: timing needs none."""
    path = workspace.root / "gpt2" / f"{kind}.gguf"
    if not path.exists():
        with appearing_whole(path) as partial:
            # Elsewhere, since llama-bench would inherit this process's peak memory.
            in_new_process(_write, workspace.gpt2(), partial, kind)
    return path


def _write(checkpoint: Path, path: Path, kind: str) -> None:
    import gguf
    from safetensors.numpy import load_file

    config = json.loads((checkpoint / "config.json").read_bytes())
    writer = gguf.GGUFWriter(path, "gpt2")
    writer.add_block_count(config["n_layer"])
    writer.add_context_length(config["n_positions"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config["n_layer"])
    for name, array in load_file(checkpoint / "model.safetensors").items():
        if name.endswith(".attn.bias"):  # a stored causal mask
            continue
        is_matrix = array.ndim == 2 and not name.startswith("wpe")
        type = gguf.GGMLQuantizationType[kind if is_matrix else "F32"]
        rows = np.ascontiguousarray(array.T if name.startswith("h.") else array)
        renamed = names.get_name(name, try_suffixes=(".weight", ".bias")) or name
        writer.add_tensor(renamed, gguf.quants.quantize(rows, type), raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
