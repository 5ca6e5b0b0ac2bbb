"""Checkpoint to bundle."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import get_args

from bundle_spec import Draft
from bundle_spec.paths import user_path
from bundle_spec.spec import UNNAMED_LICENSE, read_manifest
from bundle_spec.text_files import read_text
from coreml_model_kit.defaults import (
    MIXED_BITS,
    OWN_TEXTS,
    CacheWrite,
    check_bits,
    check_cache_write,
    read_size,
)
from coreml_model_kit.jobs import (
    new_bundle,
    read_calibration,
    require_compiled,
    require_converter,
    write_vectors,
)
from coreml_model_kit.llm_names import LM_HEAD, MAX_AXIS
from llm_coreml import contract, samples, vectors
from llm_coreml.contract import LayoutName
from llm_coreml.upstream import ADAPTER, CHECKPOINT
from mlprogram import InputError
from mlprogram.types import StrPath

_log = logging.getLogger(__name__)


def build(
    out: StrPath,
    *,
    checkpoint: StrPath | None = None,
    stand_in: bool = False,
    adapter: StrPath | None = None,
    layout: LayoutName = "own",
    bits: float | None = None,
    size: int | str | None = None,
    calibration: StrPath = OWN_TEXTS,
    context: int | Sequence[int] | None = None,
    prefill_length: int | None = None,
    wide: Sequence[int] | None = None,
    separate: bool = False,
    layers_per_chunk: int | None = None,
    license_file: StrPath | None = None,
    encoding: str | None = None,
    cache_write: CacheWrite = "slice",
    version: str | None = None,
) -> Path:
    """Write the bundle to `out`.

    By default it has contexts of 512 and 2048 tokens and prefills 64 at a time, as far as the model
    allows. With `separate`, each function is a package, with its own copy of the weights.

    `wide` has the rows of the further decode functions, which check guesses: by default 4 and 16,
    or none with `separate`. A chunk has at most `layers_per_chunk` layers, and never more than fit
    a phone.

    With `layout` "anemll", ANEMLL's Swift runtime loads it. It then has one context, by default of
    1024 tokens, and no wide functions.

    `bits` is the layers' mean width, from 3 to 8, or 16, and by default 8. In its place, `size` has
    the bytes that the bundle must fit in, as a number or as "700MB". The rounding is calibrated on
    texts that the model writes ("self"), on a text file, or not at all ("none").

    A build that was stopped goes on from its last finished block, when it is called again.
    """
    limit = read_size(size, bits)
    bits = MIXED_BITS if limit else 8 if bits is None else bits
    check_bits(bits)
    text = read_calibration(calibration, bits, encoding)
    terms = read_text(user_path(license_file), encoding=encoding) if license_file else None
    if terms is not None and not terms.strip():
        raise InputError(f"{license_file}: expected the text of a licence, found nothing.")
    if layers_per_chunk is not None and layers_per_chunk < 1:
        raise InputError(f"--layers-per-chunk: expected at least 1, found {layers_per_chunk}.")
    check_cache_write(cache_write)
    _check_layout(layout, wide=wide, separate=separate, cache_write=cache_write)
    require_converter(contract.NAME)

    from coreml_model_kit import converter
    from coreml_model_kit.jobs import cut_texts, open_texts
    from llm_coreml.converter import anemll, anemll_files, app_files
    from llm_coreml.converter.card import describe_for_card
    from llm_coreml.converter.layout import Layout
    from llm_coreml.converter.models import open_model

    with (
        ADAPTER.open(adapter) if adapter is not None else nullcontext() as tuning,
        CHECKPOINT.open_under(tuning, checkpoint, stand_in=stand_in) as source,
    ):
        tuned = tuning.folder if tuning else None
        opened = open_model(source.folder, tuned)
        plan: Layout | anemll.AnemllLayout
        if layout == "anemll":
            anemll.check_fit(opened)
            length, block = _anemll_sizes(context, prefill_length, opened.longest_context)
            plan = anemll.AnemllLayout(
                context=length, prefill_length=block, bits=bits, layers_per_chunk=layers_per_chunk
            )
        else:
            contexts, block = _sizes(context, prefill_length, opened.longest_context)
            plan = Layout(
                contexts=contexts,
                prefill_length=block,
                wide=_wide_rows(wide, contexts[0], separate=separate),
                bits=bits,
                separate=separate,
                layers_per_chunk=layers_per_chunk,
            )
        vocabulary = app_files.read_vocabulary(source.folder, tuned, opened)
        tokenizer = vocabulary.tokenizer
        texts = None if text is None else cut_texts(tokenizer, text, calibration, tokenizer.prefix)
        for head_size in opened.head_sizes:
            converter.check_head_size(head_size)
        sources = {CHECKPOINT.role: source} | ({ADAPTER.role: tuning} if tuning else {})
        name = "-".join(each.source["location"].rpartition("/")[2] for each in sources.values())

        def calibrate(compressor: converter.Compressor) -> None:
            if texts is not None:
                compressor.calibrate(texts, "file")
            elif calibration == OWN_TEXTS and bits < 16:
                compressor.calibrate_on_own_texts(open_texts(vocabulary), tokenizer.size)

        def write(draft: Draft, compressor: converter.Compressor) -> None:
            common = app_files.common_config(
                draft, source.folder, tuned, opened.model_type, model, vocabulary
            )
            rounded = "fp16" if bits == 16 else f"{recipe.bits:.3g} bits"
            change = f"with the weights rescaled and rounded to {rounded}"
            converter.carry_license(draft, source.folder, change, terms)
            chunks = plan.chunks(model, recipe)
            if isinstance(plan, Layout):
                head = plan.head(opened.vocab_size, is_table=is_tied)
                converter.write_packages(draft, compressor, chunks, head, cache_write)
                plan.declare(draft, model, chains := plan.chains(len(chunks)))
                app_files.write_app_files(draft, common, model, vocabulary, plan, chains)
                write_vectors(draft, "llm_coreml", vectors.compute)
            else:  # an app has no step of its own to test, and loads only compiled models
                head = plan.head(opened.vocab_size)
                converter.write_packages(draft, compressor, chunks, head, cache_write)
                plan.write_embedding(draft, model)
                plan.declare(draft, len(chunks))
                anemll_files.write_app_files(draft, common, vocabulary, plan)
                require_compiled(draft)
                anemll_files.offer_compiled_alone(draft, vocabulary)
            describe_for_card(draft, vocabulary, tuned, source.folder)

        with new_bundle(out, contract.NAME, version, sources, name=name) as draft:
            model = opened.architecture(samples.for_scales(vocabulary), bits)
            # ANEMLL's runtime loads its table as a model of its own.
            is_tied = isinstance(plan, Layout) and converter.is_tied(model)
            recipe = converter.Recipe(bits, model.matrices)
            if limit:
                recipe = converter.SizedRecipe(limit, model.matrices, model.weights.shapes[LM_HEAD])
            converter.write_compressed(
                draft,
                model,
                recipe,
                calibrate=calibrate,
                write=write,
                settings=(plan, limit, cache_write, terms, text or calibration),
                is_tied=is_tied,
                variant=None if isinstance(plan, Layout) else contract.Anemll.VARIANT,
            )
    manifest = read_manifest(user_path(out))
    for each in manifest["licenses"]:
        if each["id"] == UNNAMED_LICENSE:
            _log.warning(
                "The checkpoint names no licence. Name it with `coreml-bundle init --license ID`."
            )
        if not manifest["files"].keys() >= set(each["files"]):
            _log.warning(
                "The licence's text is missing. To push, give --license-file, or put it in the "
                "bundle as LICENSE and run `coreml-bundle init`."
            )
    return user_path(out)


def _check_layout(
    layout: str, *, wide: Sequence[int] | None, separate: bool, cache_write: CacheWrite
) -> None:
    if layout not in get_args(LayoutName):
        raise InputError(f"--layout: expected own or anemll, found {layout!r}.")
    refusals = {
        "--wide: ANEMLL's runtime checks no guesses": wide,
        "--separate: ANEMLL's runtime wants both functions in one model": separate,
        "--cache-write blend: a chunk may write only its own part of the one state": (
            cache_write == "blend"
        ),
    }
    for reason, is_given in refusals.items():
        if layout == "anemll" and is_given:
            raise InputError(f"--layout anemll cannot hold {reason}.")


def _anemll_sizes(
    context: int | Sequence[int] | None, block: int | None, trained: int
) -> tuple[int, int]:
    default = min(contract.Anemll.DEFAULT_CONTEXT, trained)
    contexts, block = _sizes(default if context is None else context, block, trained)
    if len(contexts) > 1:
        raise InputError(f"--layout anemll cannot hold --context {contexts}: it has one length.")
    if context is not None and contexts[0] % block:
        raise InputError(
            f"--layout anemll cannot hold --context {contexts[0]}: its runtime pads a prompt's "
            f"last block, so the context must be a multiple of --prefill-length, {block}."
        )
    return contexts[0] // block * block, block


def _wide_rows(given: Sequence[int] | None, context: int, *, separate: bool) -> list[int]:
    if given is None:
        return [] if separate else [rows for rows in contract.DEFAULT_WIDE if rows <= context]
    if not all(2 <= rows <= min(context, contract.WIDEST) for rows in given):
        most = min(context, contract.WIDEST)
        raise InputError(f"--wide: expected none, or rows from 2 to {most}; found {list(given)}.")
    return sorted(set(given))


def _sizes(
    context: int | Sequence[int] | None, block: int | None, trained: int
) -> tuple[list[int], int]:
    most = min(trained, MAX_AXIS)
    given = [min(each, most) for each in contract.DEFAULT_CONTEXTS] if context is None else context
    contexts = [given] if isinstance(given, int) else sorted(set(given))
    if not contexts or not 8 <= contexts[0] <= contexts[-1] <= most:
        raise InputError(f"--context: expected lengths from 8 to {most}, found {contexts}.")
    block = min(contexts[0], contract.DEFAULT_PREFILL_LENGTH) if block is None else block
    if not 2 <= block <= contexts[0]:
        raise InputError(f"--prefill-length: expected 2 to {contexts[0]}, found {block}.")
    return contexts, block
