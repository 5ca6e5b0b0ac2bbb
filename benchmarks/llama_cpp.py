"""llama.cpp through its C interface, and GPT-2 in its file format."""

import importlib
import json
import logging
import os
import platform
import re
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType

import numpy as np

from benchmarks.rows import MissingError, Sample
from benchmarks.workers import in_new_process
from benchmarks.workspace import Workspace, appearing_whole
from mlprogram.types import Array

# Vector instructions that llama.cpp can use: Linux's name for each, and its own.
_INSTRUCTIONS = {
    "avx": "AVX",
    "avx2": "AVX2",
    "f16c": "F16C",
    "fma": "FMA",
    "avx_vnni": "AVX_VNNI",
    "avx512f": "AVX512",
    "avx512vbmi": "AVX512_VBMI",
    "avx512_vnni": "AVX512_VNNI",
    "avx512_bf16": "AVX512_BF16",
    "amx_int8": "AMX_INT8",
    "asimd": "NEON",
    "asimdhp": "FP16_VA",
    "asimddp": "DOTPROD",
    "i8mm": "MATMUL_INT8",
    "sve": "SVE",
}
_CONTEXT = 512  # as in our bundle


@dataclass(frozen=True)
class Settings:
    flash_attention: bool
    cache: str

    def __str__(self) -> str:
        return f"flash attention {'on' if self.flash_attention else 'off'}, {self.cache} cache"


SETTINGS = [Settings(flash, cache) for flash in (True, False) for cache in ("F16", "F32")]
"""Which of these is the fastest depends on the processor and on the job."""


def processor_flags() -> set[str]:
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return {"asimd", "asimddp"}  # every such Mac has these
    try:
        return set(Path("/proc/cpuinfo").read_text().partition("\n\n")[0].split())
    except OSError as error:
        raise MissingError(f"this processor's instructions are not known ({error})") from error


def native_features(system_info: str) -> list[str]:
    """What a build says that it has. One that would leave part of the processor idle is refused."""
    features, flags = re.findall(r"(\w+) = 1\b", system_info), processor_flags()
    wanted = (name for flag, name in _INSTRUCTIONS.items() if flag in flags)
    if lacking := [name for name in wanted if name not in features]:
        raise MissingError(
            f"this llama.cpp was built without {', '.join(lacking)}, which the processor has, so a "
            "ratio to it would flatter us. Build it again, with a compiler that knows them: "
            "`uv cache clean llama-cpp-python`, then `nox -s bench --reuse-venv=no`."
        )
    return features


def load_library() -> tuple[ModuleType, str]:
    """The bindings, and their version and features in words."""
    library = importlib.import_module("llama_cpp")
    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)  # it warns at each load
    features = native_features(library.llama_print_system_info().decode())
    library.llama_backend_init()
    return library, f"llama-cpp-python {library.__version__} with {' '.join(features)}"


class LlamaCpp:
    """A model on the CPU, with its cache. The `Llama` class would copy every row of logits."""

    def __init__(self, library: ModuleType, path: Path, threads: int, settings: Settings) -> None:
        self._library = library
        loading = library.llama_model_default_params()
        loading.n_gpu_layers = 0
        self._model = library.llama_model_load_from_file(os.fsencode(path), loading)
        options = library.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = _CONTEXT, threads, threads
        options.flash_attn_type = int(settings.flash_attention)
        options.type_k = options.type_v = getattr(library, f"GGML_TYPE_{settings.cache}")
        options.offload_kqv = options.op_offload = False
        self._context = self._model and library.llama_init_from_model(self._model, options)
        if not self._context:
            raise RuntimeError(f"llama.cpp cannot load {path} with {settings}")
        self._batch = library.llama_batch_init(_CONTEXT, 0, 1)
        self._width = library.llama_vocab_n_tokens(library.llama_model_get_vocab(self._model))

    def logits(self, ids: Sequence[int], start: int, *, last_only: bool = False) -> Array:
        """[rows, vocabulary], for `ids` from position `start`. The next call overwrites it."""
        library, batch = self._library, self._batch
        library.llama_memory_seq_rm(library.llama_get_memory(self._context), 0, start, -1)
        batch.n_tokens = len(ids)
        for row, token in enumerate(ids):
            batch.token[row], batch.pos[row] = token, start + row
            batch.logits[row] = not last_only or row == len(ids) - 1
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
        if status := library.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        rows = library.llama_get_logits(self._context)
        return np.ctypeslib.as_array(rows, (1 if last_only else len(ids), self._width))

    def close(self) -> None:
        self._library.llama_batch_free(self._batch)
        self._library.llama_free(self._context)
        self._library.llama_model_free(self._model)


def at_its_best(
    library: ModuleType,
    build: str,
    path: Path,
    threads: int,
    prepare: Callable[[LlamaCpp], Callable[[], Sample]],
    trials: int = 3,
) -> Callable[[], Sample]:
    """The job that `prepare` makes of a decoder, with the settings that prove fastest for it."""

    def trial(settings: Settings) -> float:
        with closing(LlamaCpp(library, path, threads, settings)) as decoder:
            run = prepare(decoder)
            return min(run().measures["seconds"] for _ in range(trials))

    best = min(SETTINGS, key=trial)
    run = prepare(LlamaCpp(library, path, threads, best))
    return lambda: replace(run(), setup=f"{build}; {best}")


def quantize(source: Path, target: Path, kind: str) -> None:
    library, _ = load_library()
    options = library.llama_model_quantize_default_params()
    options.ftype = getattr(library, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if status := library.llama_model_quantize(os.fsencode(source), os.fsencode(target), options):
        raise RuntimeError(f"llama_model_quantize returned {status}")


def write_gpt2(workspace: Workspace, kind: str) -> Path:
    """Matrices as `kind`, the rest as fp32, and no tokenizer: timing needs none."""
    path = workspace.root / "gpt2" / f"{kind}.gguf"
    if not path.exists():
        with appearing_whole(path) as partial:
            # Elsewhere, since it would count in this process's peak memory.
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
