"""Checkpoint to bundle."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from numbers import Integral
from pathlib import Path

import numpy as np

from bundle_spec import BundleError, Draft, FileError
from bundle_spec.paths import user_path
from bundle_spec.progress import tracked
from bundle_spec.text_files import read_text
from coreml_model_kit.defaults import check_plain_bits
from coreml_model_kit.jobs import new_bundle, require_compiled, require_converter, write_vectors
from mlprogram import InputError
from mlprogram.types import Array, StrPath
from omnivoice_coreml import contract, vectors
from omnivoice_coreml.contract import DECODER, PACKAGES, STEP, Bucket
from omnivoice_coreml.runtime.bundle import Settings
from omnivoice_coreml.runtime.graphs import step_inputs
from omnivoice_coreml.runtime.parts import Planner
from omnivoice_coreml.runtime.prompt import Prompter, Style
from omnivoice_coreml.runtime.voices import Voice, all_voices, defaults_advice, voice_files
from omnivoice_coreml.upstream import CHECKPOINT

MAX_FRAMES = 768  # upstream itself splits a text that takes longer than 30 s
VOICE_SECONDS = (2, 30)

_SAMPLE_BUCKET = Bucket(96, 32)
_SAMPLE_TEXT = "The ferry left at dawn. 明天见。"
_OTHER_BUNDLE = dataclasses.replace(CHECKPOINT, role="voices", files=[contract.voice_file("*")])

_log = logging.getLogger(__name__)


def build(
    out: StrPath,
    *,
    checkpoint: StrPath | None = None,
    stand_in: bool = False,
    buckets: Sequence[int] | None = None,
    longest_voice: float | None = None,
    voices: StrPath | None = None,
    license_files: Sequence[StrPath] = (),
    bits: int = 16,
    version: str | None = None,
) -> Path:
    """Write the bundle to `out`. Voices and licence texts that are already there stay.

    `buckets` are target lengths in frames. Each leaves room for a voice of `longest_voice`
    seconds: by default 5, or the longest in the bundle. `voices` is another bundle, a folder of
    voices or one voice's file, to import from. `bits` is the width of the step's layers.
    """
    check_plain_bits(bits)
    targets = _targets(buckets, stand_in)
    if longest_voice is not None and not VOICE_SECONDS[0] <= longest_voice <= VOICE_SECONDS[1]:
        shortest, longest = VOICE_SECONDS
        raise InputError(
            f"--longest-voice: expected {shortest} to {longest} seconds, found {longest_voice}."
        )
    require_converter(contract.NAME)

    from coreml_model_kit.checkpoint import Tensors
    from coreml_model_kit.converter import PlainRecipe, save_package
    from omnivoice_coreml.converter import app_files, licenses
    from omnivoice_coreml.converter.card import describe_for_card
    from omnivoice_coreml.converter.checkpoint import CodecConfig, Config
    from omnivoice_coreml.converter.decoder import CodecDecoder
    from omnivoice_coreml.converter.headroom import fit_projections
    from omnivoice_coreml.converter.step import Step
    from omnivoice_coreml.converter.tokenizer import copy_tokenizer

    imported = {} if voices is None else _find_voices(voices)
    keep = [contract.VOICES, licenses.BOSON, licenses.LLAMA]
    with (
        CHECKPOINT.open(checkpoint, stand_in=stand_in) as source,
        new_bundle(out, contract.NAME, version, {CHECKPOINT.role: source}, keep=keep) as draft,
    ):
        codec_folder = source.folder / contract.CODEC_FOLDER
        model = Config.read(source.folder)
        codec = CodecConfig.read(codec_folder, model)
        licenses.write_licenses(draft, source, license_files, is_compressed=bits < 16)
        special_tokens = copy_tokenizer(draft, source.folder, model.vocab_size)
        prompter = Prompter(draft.path(contract.TOKENIZER), special_tokens)
        kept = _gather_voices(draft, imported, model.num_audio_codebook, model.mask_id)
        own = _unpublished_voices(user_path(out), kept, model.num_audio_codebook, model.mask_id)

        seconds = longest_voice or contract.DEFAULT_LONGEST_VOICE
        frames = math.ceil(seconds * codec.sample_rate / codec.samples_per_frame)
        rooms = [contract.voice_positions(frames)]
        if longest_voice is None:
            rooms += [voice.frames + len(prompter.encode(voice.text)) for voice in (*kept, *own)]
        contents = app_files.Contents(
            model=model,
            codec=codec,
            buckets=[Bucket.holding(target, max(rooms)) for target in targets],
            special_tokens=special_tokens,
            voices=[voice.name for voice in kept],
        )
        app_files.write_config(draft, contents)
        planner = Planner(Settings.read(draft.folder), prompter, Style())
        for voice in kept:
            planner.require_room(voice.name, (voice.text, voice.frames))

        _log.info("Reading the weights")
        decoder = CodecDecoder(codec, Tensors(codec_folder), model.num_audio_codebook)
        recipe = PlainRecipe(bits)
        step = Step(model, Tensors(source.folder), recipe)
        recipe.record(draft)
        _log.info("Measuring how large the activations grow")
        sample = _sample_call(prompter, model.num_audio_codebook, model.mask_id)
        fit_projections(step, _SAMPLE_BUCKET, sample)
        graphs = (
            (DECODER, {contract.decoder_function(n): decoder.function(n) for n in targets}),
            (STEP, {bucket.function: step.function(bucket) for bucket in contents.buckets}),
        )
        for graph, functions in tracked(graphs, "Writing packages"):
            # The graphs are written as they should be saved, so the passes would only take time.
            save_package(draft.path(PACKAGES[graph]), functions, optimize=False)
        app_files.declare_graphs(draft, contents, recipe.label)
        require_compiled(draft)
        describe_for_card(draft, contents)
        write_vectors(draft, "omnivoice_coreml", vectors.compute)
    if not (kept or own):
        _log.warning(
            "The bundle has no voice yet, so each text gets a speaker of the model's choice. %s",
            defaults_advice(out),
        )
    return user_path(out)


def _sample_call(prompter: Prompter, codebooks: int, mask_id: int) -> dict[str, Array]:
    """A step halfway through an utterance, after a voice. The codes are random."""
    bucket, random = _SAMPLE_BUCKET, np.random.Generator(np.random.PCG64(0))
    voice, codes = random.integers(mask_id, size=(2, codebooks, bucket.target))
    codes[:, bucket.target // 2 :] = mask_id
    ids = prompter.ids(_SAMPLE_TEXT, Style("en"), "Hello.")[: bucket.cond - 2 * bucket.target]
    return step_inputs(bucket, ids, voice, codes, mask_id)


def _targets(buckets: Sequence[int] | None, stand_in: bool) -> list[int]:
    if buckets is None:
        buckets = contract.STAND_IN_BUCKETS if stand_in else contract.DEFAULT_BUCKETS
    allowed = range(contract.ALIGNMENT, MAX_FRAMES + 1, contract.ALIGNMENT)
    if not len(buckets) or not all(isinstance(n, Integral) and n in allowed for n in buckets):
        raise InputError(
            f"--buckets: expected frame counts that are multiples of {contract.ALIGNMENT}, "
            f"up to {MAX_FRAMES}; found {list(buckets)}."
        )
    return sorted(set(map(int, buckets)))


def _find_voices(location: StrPath) -> dict[str, Path]:
    path = user_path(location)
    if path.is_file():
        return {path.stem: path}
    if not path.is_dir():
        with _OTHER_BUNDLE.open(location) as other:  # fetches the voices alone
            path = other.folder
    is_bundle = (path / contract.VOICES).is_dir() or (path / contract.CONFIG).exists()
    if not (files := voice_files(path / contract.VOICES if is_bundle else path)):
        raise InputError(f"--voices: {location} has no {contract.voice_file('<name>')}.")
    return files


def _unpublished_voices(
    out: Path, kept: Sequence[Voice], codebooks: int, mask_id: int
) -> list[Voice]:
    """The private voices, which stay in the folder and so need room in the buckets too."""
    voices = []
    for name, path in all_voices(out).items():
        if name not in {voice.name for voice in kept}:
            with suppress(BundleError, FileError):  # a person's file, which need not be a voice
                voices.append(Voice.read(path, codebooks=codebooks, mask_id=mask_id))
    return voices


def _gather_voices(
    draft: Draft, imported: dict[str, Path], codebooks: int, mask_id: int
) -> list[Voice]:
    """Write the kept voices and then the imported ones. An import never replaces a voice."""
    voices: dict[str, Voice] = {}
    kept = voice_files(draft.folder / contract.VOICES)
    for name, path in [*kept.items(), *imported.items()]:
        voice = Voice.read(path, codebooks=codebooks, mask_id=mask_id)
        relative, key = contract.voice_file(name), name.casefold()  # as a Mac compares names
        if voice.source.get("stand_in") and not draft.manifest["stand_in"]:
            _log.warning("The voice %s is left out: a stand-in made it.", name)
            if path == kept.get(name):
                path.unlink()
        elif key in voices:
            if voices[key].document() != voice.document():
                _log.warning("%s is not imported: the bundle has another voice %s.", path, name)
        else:
            voices[key] = voice
            draft.write_text(relative, read_text(path), schema=contract.VOICE_SCHEMA)
    return sorted(voices.values(), key=lambda voice: voice.name)
