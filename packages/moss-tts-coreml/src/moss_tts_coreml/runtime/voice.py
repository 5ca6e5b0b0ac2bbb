"""A voice to clone: a recording's codes, int32 [frames, codebooks], which `.npy` files can keep."""

from pathlib import Path

import numpy as np

from bundle_spec import FileError, Session
from bundle_spec.paths import user_path
from bundle_spec.spec import write_array
from bundle_spec.text_files import refuse_pointer
from coreml_model_kit.runtime import read_audio, replacing, warn_if_cut_off
from mlprogram import InputError
from mlprogram.types import Array
from moss_tts_coreml.contract import CODEC_ENCODER, CODES, Sizes
from moss_tts_coreml.runtime.calls import Run, encoder_inputs

SUFFIX = ".npy"


def read_voice(session: Session, sizes: Sizes, path: Path, max_frames: int) -> Array:
    """From a recording, or from codes that were saved."""
    if path.suffix.lower() != SUFFIX:
        seconds = max_frames * sizes.samples_per_frame / sizes.sample_rate
        audio = read_audio(
            path, rate=sizes.sample_rate, channels=sizes.channels, max_seconds=seconds
        )
        warn_if_cut_off(path, audio, sizes.sample_rate)
        return encode(session, sizes, audio)[:max_frames]  # resampling can add a sample
    refuse_pointer(user_path(path))
    try:
        codes = np.lib.format.open_memmap(user_path(path), mode="r")
    except (OSError, ValueError) as error:
        raise FileError(f"{path}: cannot be read as saved codes ({error}).") from error
    return check_voice(codes, sizes, max_frames, str(path))


def check_voice(codes: Array, sizes: Sizes, max_frames: int, where: str) -> Array:
    if codes.dtype.kind not in "iu" or codes.shape[1:] != (sizes.codebooks,):
        raise InputError(
            f"{where}: expected integer codes [frames, {sizes.codebooks}], "
            f"found {codes.dtype} {list(codes.shape)}. Give a recording as a file."
        )
    if not 1 <= len(codes) <= max_frames:
        raise InputError(f"{where}: expected 1 to {max_frames} frames, found {len(codes)}.")
    if codes.min() < 0 or codes.max() >= sizes.codebook_size:
        raise InputError(f"{where}: expected codes from 0 to {sizes.codebook_size - 1}.")
    return np.array(codes, np.int32)


def write_voice(path: Path, codes: Array) -> None:
    if path.suffix.lower() != SUFFIX:
        raise InputError(f"{path}: expected a name that ends in {SUFFIX}.")
    with replacing(path) as temporary:
        write_array(temporary, codes, npy=True)


def as_frames(audio: Array, sizes: Sizes) -> Array:
    """[samples, channels] -> [frames, samples per frame, channels]. Zeros fill the last frame."""
    padded = np.pad(audio, ((0, -len(audio) % sizes.samples_per_frame), (0, 0)))
    return padded.reshape(-1, sizes.samples_per_frame, sizes.channels)


def encode(session: Session, sizes: Sizes, audio: Array) -> Array:
    """The encoder is loaded only for this long. Speaking does not need it."""
    try:
        run = Run(session.model(CODEC_ENCODER))
        frames = enumerate(as_frames(audio, sizes))
        return np.concatenate([run(encoder_inputs(each, n), CODES) for n, each in frames])
    finally:
        session.release(CODEC_ENCODER)
