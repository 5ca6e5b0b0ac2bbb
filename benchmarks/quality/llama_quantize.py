"""A SmolLM2 checkpoint through llama.cpp's own tools, and the weights that come back."""

import json
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.rows import MissingError
from benchmarks.workspace import appearing_whole
from mlprogram.types import Array


def quantized(checkpoint: Path, folder: Path, kind: str, texts: Array, threads: int) -> Path:
    """A GGUF file of this type, with an importance matrix from the ids `texts` [texts, tokens].

    Its table has llama.cpp's own choice of type, unless `kind` names one, as in "Q5_K_S+Q5_1".
    """
    from tokenizers import Tokenizer

    if missing := [tool for tool in ("llama-imatrix", "llama-quantize") if not shutil.which(tool)]:
        raise MissingError(f"{missing[0]} is not on the PATH. It comes with llama.cpp.")
    dense, matrix, path = (folder / f"{name}.gguf" for name in ("F16", "importance", kind))
    if not dense.exists():
        with appearing_whole(dense) as partial:
            _write(checkpoint, partial)
    if not matrix.exists():
        with appearing_whole(matrix) as partial:
            tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
            text = "".join(tokenizer.decode_batch(texts.tolist(), skip_special_tokens=False))
            (file := folder / "calibration.txt").write_text(text, encoding="utf-8")
            options = ["-c", texts.shape[1], "-t", threads, "--parse-special", "--no-escape"]
            options += ["--no-ppl"]
            _run(matrix, "llama-imatrix", "-m", dense, "-f", file, "-o", partial, *options)
    if not path.exists():
        with appearing_whole(path) as partial:
            layers, _, table = kind.partition("+")
            chosen = (
                ["--token-embedding-type", table, "--output-tensor-type", table] if table else []
            )
            _run(
                path,
                "llama-quantize",
                "--imatrix",
                matrix,
                *chosen,
                dense,
                partial,
                layers,
                threads,
            )
    return path


def layer_bits(path: Path) -> float:
    import gguf

    layers = [t for t in gguf.GGUFReader(path).tensors if "blk." in t.name and len(t.shape) == 2]
    return 8 * sum(int(t.n_bytes) for t in layers) / sum(int(t.n_elements) for t in layers)


def dequantized(checkpoint: Path, path: Path) -> Iterator[tuple[str, Array]]:
    """Each tensor in float32, under the checkpoint's name."""
    import gguf

    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, theirs, order in _tensors(checkpoint):
        values = gguf.quants.dequantize(stored[theirs].data, stored[theirs].tensor_type)
        yield name, values[np.argsort(order)]


def _run(making: Path, *command: object) -> None:
    with making.with_suffix(".log").open("wb") as log:
        subprocess.run(list(map(str, command)), check=True, stdout=log, stderr=log)


def _tensors(checkpoint: Path) -> Iterator[tuple[str, str, Array]]:
    """Our name, llama.cpp's, and its order of rows: its RoPE pairs neighbours, not halves."""
    import gguf

    from coreml_model_kit.checkpoint import Tensors

    config = json.loads((checkpoint / "config.json").read_bytes())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, shape in Tensors(checkpoint).shapes.items():
        order = np.arange(shape[0])
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            order = order.reshape(-1, 2, half).swapaxes(1, 2).ravel()
        yield name, names.get_name(name, try_suffixes=(".weight",)) or name, order


def _write(checkpoint: Path, path: Path) -> None:
    import gguf

    from coreml_model_kit.checkpoint import Tensors

    config = json.loads((checkpoint / "config.json").read_bytes())
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    tokenizer = json.loads((checkpoint / "tokenizer.json").read_bytes())
    ids, added = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types(
        [kinds.CONTROL if id in added else kinds.NORMAL for id in range(len(ids))]
    )
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_add_bos_token(False)

    tensors = Tensors(checkpoint)
    for name, theirs, order in _tensors(checkpoint):
        values = tensors.read(name, tensors.shapes[name])[order]
        writer.add_tensor(theirs, values.astype(np.float16) if values.ndim == 2 else values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
