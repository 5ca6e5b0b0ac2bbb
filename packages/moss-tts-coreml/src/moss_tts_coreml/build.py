"""Checkpoints to bundle."""

from pathlib import Path

from bundle_spec.paths import user_path
from bundle_spec.progress import tracked
from coreml_model_kit.defaults import CacheWrite, check_cache_write, check_plain_bits
from coreml_model_kit.jobs import new_bundle, require_compiled, require_converter, write_vectors
from mlprogram.types import StrPath
from moss_tts_coreml import contract, vectors
from moss_tts_coreml.upstream import CHECKPOINT, CODEC


def build(
    out: StrPath,
    *,
    checkpoint: StrPath | None = None,
    codec: StrPath | None = None,
    stand_in: bool = False,
    bits: int = 16,
    cache_write: CacheWrite = "slice",
    version: str | None = None,
) -> Path:
    """Write the bundle to `out`. On a Mac with Xcode, the graphs are compiled too.

    `bits` is the width of the global decoder's matrices.
    """
    check_plain_bits(bits)
    check_cache_write(cache_write)
    require_converter(contract.NAME)

    from coreml_model_kit.converter import PlainRecipe, save_package
    from moss_tts_coreml.checkpoint import read_codec_weights, read_configs, read_speech_weights
    from moss_tts_coreml.converter.app_files import write_app_files
    from moss_tts_coreml.converter.card import describe_for_card
    from moss_tts_coreml.converter.codec import codec_decoder, codec_encoder
    from moss_tts_coreml.converter.speech import global_decoder, local_decoder
    from moss_tts_coreml.converter.tokenizer import write_tokenizer

    with (
        CHECKPOINT.open(checkpoint, stand_in=stand_in) as speech_source,
        CODEC.open(codec, stand_in=stand_in) as codec_source,
        new_bundle(
            out, contract.NAME, version, {CHECKPOINT.role: speech_source, CODEC.role: codec_source}
        ) as draft,
    ):
        speech_config, codec_config = read_configs(speech_source.folder, codec_source.folder)
        write_tokenizer(draft, speech_source.folder, speech_config.vocab_size)
        speech = speech_config, read_speech_weights(speech_source.folder, speech_config)
        audio = codec_config, read_codec_weights(codec_source.folder, codec_config)
        recipe = PlainRecipe(bits)
        graphs = (
            (contract.GLOBAL_DECODER, global_decoder(*speech, recipe), True),
            (contract.LOCAL_DECODER, local_decoder(*speech), False),
            (contract.CODEC_ENCODER, codec_encoder(*audio), False),
            (contract.CODEC_DECODER, codec_decoder(*audio), True),
        )
        for name, function, is_mixed in tracked(graphs, "Writing packages"):
            path = f"{name}.mlpackage"
            save_package(draft.path(path), function, cache_write=cache_write)
            draft.add_graph(
                name,
                path,
                role=contract.ROLES[name],
                compute_units=contract.COMPUTE_UNITS,
                precision="mixed" if is_mixed else "float32",
                compression=recipe.label if name == contract.GLOBAL_DECODER else "none",
            )
        recipe.record(draft)
        write_app_files(draft, speech_config, codec_config)
        require_compiled(draft)
        describe_for_card(draft)
        write_vectors(draft, "moss_tts_coreml", vectors.compute)
    return user_path(out)
