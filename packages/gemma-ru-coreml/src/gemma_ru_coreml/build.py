"""Checkpoint to bundle."""

import logging
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

from bundle_spec import Draft
from bundle_spec.internal import user_path
from coreml_model_kit.defaults import CacheWrite, check_cache_write
from coreml_model_kit.jobs import new_bundle, require_converter, write_vectors
from coreml_model_kit.llm_names import HEAD, LM_HEAD, MAX_AXIS, Role
from coreml_model_kit.runtime import Tokenizer
from gemma_ru_coreml import contract, samples, vectors
from gemma_ru_coreml.contract import Compression, HeadWeights, Layout, PrefillChunks
from gemma_ru_coreml.runtime.document import read_corpus
from gemma_ru_coreml.runtime.prompt import read_prompt
from gemma_ru_coreml.upstream import ADAPTER, CHECKPOINT, GOLDEN_TEXT
from mlprogram import InputError
from mlprogram.types import StrPath

if TYPE_CHECKING:
    from coreml_model_kit.checkpoint import Weights
    from gemma_ru_coreml.converter.app_files import Contents
    from gemma_ru_coreml.converter.calibration import Calibration

_log = logging.getLogger(__name__)


def build(
    out: StrPath,
    *,
    checkpoint: StrPath | None = None,
    stand_in: bool = False,
    adapter: StrPath | None = None,
    prompt_file: StrPath | None = None,
    vocab_size: int | Literal["full"] | None = None,
    corpus: StrPath | None = None,
    encoding: str | None = None,
    keep_ids: StrPath | None = None,
    context: int = contract.DEFAULT_CONTEXT,
    prefill_length: int | None = None,
    prefill_chunks: PrefillChunks = "all",
    compression: Compression = "pal8",
    head: HeadWeights | None = None,
    cache_write: CacheWrite = "slice",
    version: str | None = None,
) -> Path:
    """Write the bundle to `out`.

    By default it keeps 49,344 tokens and prefills 512 at a time, or all that there are. The head
    is int4, or fp16 with `compression="none"`.
    """
    if prefill_length is None:
        prefill_length = min(context, contract.DEFAULT_PREFILL_LENGTH)
    layout = Layout(
        context=context,
        prefill_length=prefill_length,
        prefill_chunks=prefill_chunks,
        compression=compression,
        head=head or ("fp16" if compression == "none" else "int4"),
    )
    _check_layout(layout)
    if keep_ids is not None and (vocab_size is not None or corpus is not None):
        raise InputError("--keep-ids fixes the vocabulary. Leave out --vocab-size and --corpus.")
    if isinstance(vocab_size, str) and vocab_size != "full":
        raise InputError(f"--vocab-size: expected a number or full, found {vocab_size!r}.")
    prompt = read_prompt(prompt_file, encoding)
    lines = read_corpus(Path(corpus), encoding) if corpus else ()
    check_cache_write(cache_write)
    require_converter(contract.NAME)

    from gemma_ru_coreml.converter import prune, sidecars
    from gemma_ru_coreml.converter.app_files import Contents, write_app_files
    from gemma_ru_coreml.converter.checkpoint import open_weights
    from gemma_ru_coreml.converter.config import Config
    from gemma_ru_coreml.converter.relations import declare_relations
    from gemma_ru_coreml.converter.tokenizer import Vocabulary
    from gemma_ru_coreml.converter.tuning import require_gemmas_format

    with (
        ADAPTER.open(adapter) if adapter is not None else nullcontext() as tuning,
        CHECKPOINT.open_under(tuning, checkpoint, stand_in=stand_in) as source,
    ):
        config = Config.read(source.folder)
        if context > (most := config.max_position_embeddings):
            raise InputError(f"--context: expected at most {most} for this model, found {context}.")
        weights = open_weights(source.folder, config, tuning.folder if tuning else None)
        vocabulary = Vocabulary(source.folder, config.vocab_size)
        require_gemmas_format(source.folder, tuning.folder if tuning else None)
        if prompt_file is None and tuning and (tuning.folder / contract.ADAPTER_PROMPT).is_file():
            prompt = read_prompt(tuning.folder / contract.ADAPTER_PROMPT)
        if keep_ids is not None:
            kept = prune.read_kept(vocabulary, user_path(keep_ids))
        else:
            size = contract.DEFAULT_VOCAB_SIZE if vocab_size is None else vocab_size
            needed = [*prompt.split(contract.TEXT_SLOT), GOLDEN_TEXT]
            limit = config.vocab_size if size == "full" else int(size)
            kept = prune.choose(vocabulary, limit, needed=needed, corpus=lines)
        contents = Contents(
            config=config, layout=layout, vocabulary=vocabulary, kept=kept, prompt=prompt
        )
        _give_notices(contents, is_tuned=tuning is not None)

        sources = {CHECKPOINT.role: source} | ({ADAPTER.role: tuning} if tuning else {})
        with new_bundle(out, contract.NAME, version, sources) as draft:
            _log.info("Writing the tokenizer and the tables, for %d tokens", len(kept))
            vocabulary.write_pruned(draft, kept.tolist())
            sidecars.write_id_maps(draft, kept, config.vocab_size)
            sidecars.write_tables(draft, weights, config, kept, layout)
            _write_graphs(draft, weights, contents, cache_write)
            write_app_files(draft, contents)
            declare_relations(draft, contents)
            write_vectors(draft, "gemma_ru_coreml", vectors.compute)
    return user_path(out)


def _check_layout(layout: Layout) -> None:
    for flag, value, kind in (
        ("prefill-chunks", layout.prefill_chunks, PrefillChunks),
        ("compression", layout.compression, Compression),
        ("head", layout.head, HeadWeights),
    ):
        if value not in get_args(kind):
            raise InputError(f"--{flag}: expected {' or '.join(get_args(kind))}, found {value!r}.")
    for flag, size, most in (
        ("context", layout.context, MAX_AXIS),
        ("prefill-length", layout.prefill_length, layout.context),
    ):
        if not 2 <= size <= most:
            raise InputError(f"--{flag}: expected 2 to {most}, found {size}.")


def _give_notices(contents: "Contents", *, is_tuned: bool) -> None:
    from coreml_model_kit.converter import check_head_size

    if not is_tuned:
        _log.warning("No --adapter: %s for proofreading.", contract.NOT_FINE_TUNED)
    if (length := len(contents.vocabulary.encode([contents.prompt]))) >= contents.layout.context:
        _log.warning(
            "The prompt's %d tokens fill the context, so this bundle cannot proofread. "
            "Shorten --prompt-file, or raise --context.",
            length,
        )
    for width in contents.config.head_dim.values():
        check_head_size(width)


def _write_graphs(
    draft: Draft, weights: "Weights", contents: "Contents", cache_write: CacheWrite
) -> None:
    from coreml_model_kit.converter import PlainRecipe, head_function, head_weight, save_package
    from gemma_ru_coreml.converter.checkpoint import chunk_weights
    from gemma_ru_coreml.converter.chunk import Chunk
    from gemma_ru_coreml.converter.gemma4 import Gemma4

    config, layout = contents.config, contents.layout
    recipe = PlainRecipe(8 if layout.compression == "pal8" else 16, palettes=True)
    calibration = _start_calibration(draft, contents) if layout.head == "int4" else None
    for index, span in enumerate(config.chunks()):
        _log.info("Writing chunk %d: layers %d to %d", index + 1, span[0], span[-1])
        chunk = Chunk(config, span, layout.context)
        # Its weights are compressed once for both packages, and are all that is in memory.
        model = Gemma4(config, chunk_weights(weights, config, span, recipe))
        roles: list[Role] = ["decode"]
        if chunk.is_stateful or layout.prefill_chunks == "all":
            roles.append("prefill")
        for role in roles:
            path, function = (
                layout.chunk_path(role, index),
                chunk.function(model, layout.tokens(role)),
            )
            # The passes would only merge a few index vectors, and would take most of the time.
            save_package(draft.path(path), function, optimize=False, cache_write=cache_write)
            _declare(draft, contract.graph_name(role, index), path, role, recipe.label)
        if calibration:
            calibration.run(chunk, model)
        del model, function

    _log.info("Writing the head")
    bits = {"int4": 4, "int8": 8, "fp16": 16}[layout.head]
    rows = weights.rows(LM_HEAD, contents.kept)
    head = recipe.note(
        LM_HEAD, head_weight(rows, bits, calibration.hidden if calibration else None)
    )
    save_package(draft.path(layout.head_path), head_function(head), optimize=False)
    _declare(draft, HEAD, layout.head_path, HEAD, "none" if bits == 16 else layout.head)
    recipe.record(draft, calibration.record if calibration else None)


def _start_calibration(draft: Draft, contents: "Contents") -> "Calibration":
    from gemma_ru_coreml.converter.calibration import Calibration, text_shape

    tokenizer = Tokenizer(draft.path(contract.TOKENIZER))
    texts = samples.for_calibration(tokenizer, contents.prompt, *text_shape(contents.config))
    return Calibration(draft, contents.config, contents.layout, texts)


def _declare(draft: Draft, name: str, path: str, role: str, compression: str) -> None:
    draft.add_graph(
        name,
        path,
        role=role,
        compute_units=contract.COMPUTE_UNITS,
        precision="float16",
        compression=compression,
    )
