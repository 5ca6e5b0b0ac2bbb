"""Checkpoint to bundle."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from bundle_spec.internal import read_text, user_path
from coreml_model_kit.defaults import FIRST_VERSION
from coreml_model_kit.jobs import new_bundle, require_converter
from coreml_model_kit.llm_names import MAX_AXIS
from llm_coreml import contract, samples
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
    bits: int = 8,
    context: int | Sequence[int] | None = None,
    prefill_length: int | None = None,
    separate: bool = False,
    license_file: StrPath | None = None,
    encoding: str | None = None,
    version: str = FIRST_VERSION,
) -> Path:
    """Write the bundle to `out`.

    By default it has contexts of 512 and 2048 tokens and prefills 64 at a time, as far as the model
    allows. With `separate`, each function is a package, with its own copy of the weights.
    """
    if bits not in contract.BITS:
        raise InputError(f"--bits: expected {' or '.join(map(str, contract.BITS))}, found {bits}.")
    terms = read_text(user_path(license_file), encoding=encoding) if license_file else None
    if terms is not None and not terms.strip():
        raise InputError(f"{license_file}: expected the text of a licence, found nothing.")
    require_converter(contract.NAME)

    from coreml_model_kit.converter import Layout, carry_license, check_head_size, write_packages
    from llm_coreml.converter import app_files
    from llm_coreml.converter.config import Config
    from llm_coreml.converter.headroom import measure_scales
    from llm_coreml.converter.network import Chunk

    with (
        ADAPTER.open(adapter) if adapter is not None else nullcontext() as tuning,
        CHECKPOINT.open(checkpoint, stand_in=stand_in) as source,
    ):
        config = Config(source.folder)
        contexts, block = _sizes(context, prefill_length, config.max_position_embeddings)
        layout = Layout(contexts=contexts, prefill_length=block, bits=bits, separate=separate)
        weights = config.open_weights(source.folder, tuning.folder if tuning else None)
        vocabulary = app_files.read_vocabulary(source.folder, config)
        check_head_size(config.head_dim)
        sources = {CHECKPOINT.role: source} | ({ADAPTER.role: tuning} if tuning else {})
        with new_bundle(out, contract.NAME, version, sources) as draft:
            _log.info("Measuring how large the activations grow")
            scales = measure_scales(config, weights, samples.for_scales(vocabulary))
            chains = write_packages(
                draft, weights, layout, partial(Chunk, config, weights, scales, bits)
            )
            app_files.write_tokenizer(draft, vocabulary, config)
            app_files.write_config(
                draft, source.folder, config, weights, vocabulary, layout, chains
            )
            rounded = "fp16" if bits == 16 else f"int{bits}"
            carry_license(
                draft, source.folder, f"with the weights rescaled and rounded to {rounded}", terms
            )
            draft.manifest["description"] = f"{source.source['location']} for the Neural Engine."
    return user_path(out)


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
