"""Checkpoint to bundle."""

import logging
import math
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np

from bundle_spec import Draft
from bundle_spec.paths import user_path
from coreml_model_kit.defaults import (
    MIXED_BITS,
    OWN_TEXTS,
    CacheWrite,
    check_bits,
    check_cache_write,
    read_size,
)
from coreml_model_kit.jobs import (
    cut_texts,
    new_bundle,
    read_calibration,
    require_converter,
    to_be_continued,
    write_vectors,
)
from coreml_model_kit.llm_names import MAX_AXIS
from coreml_model_kit.runtime import Tokenizer
from gemma_ru_coreml import contract, samples, vectors
from gemma_ru_coreml.contract import Compression, HeadWeights, Layout, PrefillChunks
from gemma_ru_coreml.runtime.document import read_corpus
from gemma_ru_coreml.runtime.prompt import read_prompt
from gemma_ru_coreml.upstream import ADAPTER, CHECKPOINT, GOLDEN_TEXT, is_base_model
from mlprogram import InputError
from mlprogram.types import StrPath

if TYPE_CHECKING:
    from coreml_model_kit.converter import Compressor
    from gemma_ru_coreml.converter.app_files import Contents

_LONGEST_TEXT = 512  # for the head
_SAMPLES_PER_INPUT = 2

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
    wide: bool = True,
    compression: Compression = "pal8",
    bits: float | None = None,
    size: int | str | None = None,
    calibration: StrPath = OWN_TEXTS,
    head: HeadWeights | None = None,
    cache_write: CacheWrite = "slice",
    version: str | None = None,
) -> Path:
    """Write the bundle to `out`.

    By default it keeps 49,344 tokens and prefills 512 at a time, or all that there are. Its layers
    have the card's 8-bit palettes, and its head is int4. With `bits`, the layers are calibrated and
    rounded as a chat model's are, and the head is int8. `compression="none"` is 16 bits for all.
    In place of `bits`, `size` has the bytes that the whole bundle must fit in, such as "4GB".

    `wide` adds a variant whose chunks and head take 16 rows, to check guesses.
    """
    if prefill_length is None:
        prefill_length = min(context, contract.DEFAULT_PREFILL_LENGTH)
    most_bytes = read_size(size, 16 if compression == "none" else bits)
    bits = _choose_bits(compression, MIXED_BITS if most_bytes else bits, calibration)
    layout = Layout(
        context=context,
        prefill_length=prefill_length,
        prefill_chunks=prefill_chunks,
        wide=wide and context >= contract.WIDE_ROWS,
        bits=bits,
        head=head or ("int4" if bits is None else "fp16" if bits == 16 else "int8"),
    )
    _check_layout(layout)
    if keep_ids is not None and (vocab_size is not None or corpus is not None):
        raise InputError("--keep-ids fixes the vocabulary. Leave out --vocab-size and --corpus.")
    if isinstance(vocab_size, str) and vocab_size != "full":
        raise InputError(f"--vocab-size: expected a number or full, found {vocab_size!r}.")
    prompt = read_prompt(prompt_file, encoding)
    lines = read_corpus(Path(corpus), encoding) if corpus else ()
    text = read_calibration(calibration, bits or 8, encoding)
    check_cache_write(cache_write)
    require_converter(contract.NAME)

    from coreml_model_kit.converter import Gemma4
    from gemma_ru_coreml.converter import packages, prune
    from gemma_ru_coreml.converter.app_files import Contents, write_app_files
    from gemma_ru_coreml.converter.card import describe_for_card
    from gemma_ru_coreml.converter.checkpoint import Pruned, require_gemmas_format
    from gemma_ru_coreml.converter.config import Config
    from gemma_ru_coreml.converter.relations import declare_relations
    from gemma_ru_coreml.converter.tokenizer import Vocabulary

    with (
        ADAPTER.open(adapter) if adapter is not None else nullcontext() as tuning,
        CHECKPOINT.open_under(tuning, checkpoint, stand_in=stand_in) as source,
    ):
        config = Config.read(source.folder)
        if context > (most := config.max_position_embeddings):
            raise InputError(f"--context: expected at most {most} for this model, found {context}.")
        weights = config.open_weights(source.folder, tuning.folder if tuning else None)
        vocabulary = Vocabulary(source.folder, config.vocab_size)
        require_gemmas_format(source.folder, tuning.folder if tuning else None)
        if prompt_file is None and tuning and (tuning.folder / contract.ADAPTER_PROMPT).is_file():
            prompt = read_prompt(tuning.folder / contract.ADAPTER_PROMPT)
        if keep_ids is not None:
            kept = prune.read_kept(vocabulary, user_path(keep_ids))
        else:
            count = contract.DEFAULT_VOCAB_SIZE if vocab_size is None else vocab_size
            needed = [*prompt.split(contract.TEXT_SLOT), GOLDEN_TEXT]
            limit = config.vocab_size if count == "full" else int(count)
            kept = prune.choose(vocabulary, limit, needed=needed, corpus=lines)
        contents = Contents(
            config=config,
            layout=layout,
            vocabulary=vocabulary,
            kept=kept,
            prompt=prompt,
            is_base_model=tuning is None and is_base_model(source.source["location"]),
        )
        _give_notices(contents)

        sources = {CHECKPOINT.role: source} | ({ADAPTER.role: tuning} if tuning else {})
        with new_bundle(out, contract.NAME, version, sources) as draft:
            _log.info("Writing the tokenizer and the tables, for %d tokens", len(kept))
            vocabulary.write_pruned(draft, kept.tolist())
            model = Gemma4(config, Pruned(weights, kept))
            packages.write_tables(draft, model, contents)
            calibrate = partial(_calibrate, draft, contents, calibration, text)

            def finish(draft: Draft) -> None:
                write_app_files(draft, contents)
                declare_relations(draft, contents)
                describe_for_card(draft)
                write_vectors(draft, "gemma_ru_coreml", vectors.compute)

            packages.write_graphs(
                draft,
                model,
                contents,
                calibrate,
                finish,
                cache_write,
                most_bytes,
                text or calibration,
            )
    return user_path(out)


def _choose_bits(
    compression: Compression, bits: float | None, calibration: StrPath
) -> float | None:
    if compression not in get_args(Compression):
        raise InputError(f"--compression: expected pal8 or none, found {compression!r}.")
    if compression == "none":
        if bits not in (None, 16):
            raise InputError("Give --bits or --compression none, not both.")
        return 16
    if bits is not None:
        check_bits(bits)
    elif calibration != OWN_TEXTS:
        raise InputError("--calibration needs --bits: the default palettes are not calibrated.")
    return bits


def _check_layout(layout: Layout) -> None:
    for flag, value, kind in (
        ("prefill-chunks", layout.prefill_chunks, PrefillChunks),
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


def _give_notices(contents: "Contents") -> None:
    from coreml_model_kit.converter import check_head_size

    if contents.is_base_model:
        _log.warning("No --adapter: %s for proofreading.", contract.NOT_FINE_TUNED)
    if (length := len(contents.vocabulary.encode([contents.prompt]))) >= contents.layout.context:
        _log.warning(
            "The prompt's %d tokens fill the context, so this bundle cannot proofread. "
            "Shorten --prompt-file, or raise --context.",
            length,
        )
    for width in contents.config.head_dim.values():
        check_head_size(width)


def _calibrate(
    draft: Draft, contents: "Contents", choice: StrPath, text: str | None, compressor: "Compressor"
) -> None:
    """`text` is that of `choice`, if it names a file. The draft must have its tokenizer."""
    layout, tokenizer = contents.layout, Tokenizer(draft.path(contract.TOKENIZER))
    if text is not None:
        start = [tokenizer.marker(contract.BEGIN)]
        compressor.calibrate(cut_texts(tokenizer, text, choice, start), "file")
    elif choice == OWN_TEXTS and layout.bits not in (None, 16):
        prompts = to_be_continued(samples.prompts(tokenizer, contents.prompt))
        compressor.calibrate_on_own_texts(prompts, tokenizer.size)
    elif layout.head == "int4":
        length = min(_LONGEST_TEXT, contents.config.max_position_embeddings)
        count = max(2, math.ceil(_SAMPLES_PER_INPUT * contents.config.hidden_size / length))
        texts = samples.for_calibration(tokenizer, contents.prompt, count, length)
        compressor.calibrate(np.array(texts), "built-in", head_only=True)
