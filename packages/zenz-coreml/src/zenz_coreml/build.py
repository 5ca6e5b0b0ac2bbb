"""Checkpoint to bundle."""

from pathlib import Path

from bundle_spec.paths import user_path
from bundle_spec.progress import tracked
from coreml_model_kit.defaults import CacheWrite, check_cache_write
from coreml_model_kit.jobs import new_bundle, require_converter, write_vectors
from mlprogram import InputError
from mlprogram.types import StrPath
from zenz_coreml import contract, vectors
from zenz_coreml.contract import VARIANTS, HeadWeights, Shapes, VariantName
from zenz_coreml.upstream import CHECKPOINT


def build(
    out: StrPath,
    *,
    checkpoint: StrPath | None = None,
    stand_in: bool = False,
    context: int = contract.DEFAULT_CONTEXT,
    shapes: Shapes = "range",
    only: VariantName | None = None,
    head: HeadWeights = "pal8",
    cache_write: CacheWrite = "slice",
    version: str | None = None,
) -> Path:
    """Write the bundle to `out`: all four variants, or `only` one.

    With `head="fp16"`, the 8-bit variants keep their embedding tables, and so their head, in fp16.
    """
    if head not in ("pal8", "fp16"):
        raise InputError(f"--head: expected pal8 or fp16, found {head!r}.")
    if shapes not in ("range", "fixed") or only not in (None, *VARIANTS):
        raise InputError(f"Expected shapes range or fixed, and a variant of {', '.join(VARIANTS)}.")
    check_cache_write(cache_write)
    require_converter(contract.NAME)

    from coreml_model_kit.converter import PlainRecipe, save_package
    from zenz_coreml.converter.app_files import Contents, write_app_files
    from zenz_coreml.converter.card import describe_for_card
    from zenz_coreml.converter.checkpoint import Config, read_weights
    from zenz_coreml.converter.graphs import GPT2, stateful, stateless
    from zenz_coreml.converter.tokenizer import read_vocabulary, write_tokenizer

    variants = [VARIANTS[only]] if only else list(VARIANTS.values())
    with (
        CHECKPOINT.open(checkpoint, stand_in=stand_in) as source,
        new_bundle(out, contract.NAME, version, {CHECKPOINT.role: source}) as draft,
    ):
        config = Config.read(source.folder)
        if not 2 <= context <= (most := min(config.n_positions, contract.MAX_CONTEXT)):
            raise InputError(f"--context: expected 2 to {most} for this model, found {context}.")
        vocabulary = read_vocabulary(source.folder, config.vocab_size)
        weights = read_weights(source.folder, config, context)
        matrices = {name: array for name, array in weights.items() if array.ndim == 2}
        others = {name: array for name, array in weights.items() if array.ndim == 1}
        models = {"fp16": GPT2(config, matrices, others)}
        is_compressed = any(variant.weights == "8bit" for variant in variants)
        recipe = PlainRecipe(8 if is_compressed else 16, palettes=True)
        stored = {}
        for name, matrix in tracked(matrices.items(), "Storing matrices"):
            stays_fp16 = head == "fp16" and name in contract.TABLES
            stored[name] = recipe.note(name, matrix) if stays_fp16 else recipe.store(name, matrix)
        models["8bit"] = GPT2(config, stored, others)
        recipe.record(draft)

        for variant in tracked(variants, "Writing packages"):
            model, has_state = models[variant.weights], variant.role == "stateful"
            function = stateful(model, context, shapes) if has_state else stateless(model, context)
            save_package(draft.path(variant.path), function, cache_write=cache_write)
            draft.add_graph(
                variant.name,
                variant.path,
                role=variant.role,
                compute_units=variant.compute_units,
                precision="float16",
                compression=recipe.label if variant.weights == "8bit" else "none",
            )
        write_tokenizer(draft, vocabulary)
        contents = Contents(
            variants=variants,
            vocabulary=vocabulary,
            vocab_size=config.vocab_size,
            context=context,
            shapes=shapes,
        )
        write_app_files(draft, source, contents)
        describe_for_card(draft)
        write_vectors(draft, "zenz_coreml", vectors.compute)
    return user_path(out)
