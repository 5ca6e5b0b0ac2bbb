"""The checkpoints and inputs of `mlx_audio.npz`, which holds mlx-audio's outputs for them."""

import json
from dataclasses import replace
from pathlib import Path

import ml_dtypes  # noqa: F401  (it teaches NumPy the speech model's bfloat16)
import numpy as np
from moss_support import edit_json
from safetensors.numpy import load_file

from moss_tts_coreml import stand_in
from moss_tts_coreml.stand_in.configs import TOY

RECORDING = Path(__file__).with_name("mlx_audio.npz")
RECORD_AGAIN = "uvx nox -s mlx-audio -- --record"

SEED = 1  # one for which no code of the encoder is a near tie
SCALE = replace(TOY, codec_layers=(2, 1, 1, 2))  # a second layer has its own part of the cache
CODEC_FRAMES = 13  # every ring goes round twice: the longest has 6 frames
CALL_ENDS = np.cumsum([1, 2, 84, 1, 1, 256, 256, 255, 167, 1])  # they fill the context
PROMPT_ROWS = 87
# Of logits and audio, every 13th value is kept. That is prime to the codec's patch sizes.
KEPT = np.s_[..., ::13]


def write_checkpoints(folder):
    """Into `tts` and `codec`. The rotary bases are not the real ones, so they must be read."""

    def vary_periods(config):
        for n, stage in enumerate(config["encoder_kwargs"][1::2] + config["decoder_kwargs"][1::2]):
            stage["max_period"] = 1000 * (n + 1)

    stand_in.write_checkpoint(folder / "tts", SCALE, SEED)
    stand_in.write_codec(folder / "codec", SCALE, SEED)
    edit_json(folder / "tts/config.json", lambda c: c["gpt2_config"].update(rope_base=5000.0))
    edit_json(folder / "codec/config.json", vary_periods)


def make_inputs():
    """rows: [1024, 17], half of them text alone; audio: [2, samples]; codes: [frames, 16]."""
    random = np.random.default_rng(SEED)
    rows = random.integers([SCALE.vocab_size, *[1024] * 16], size=(CALL_ENDS[-1], 17))
    rows[random.random(len(rows)) < 0.5, 1:] = 1024
    return {
        "rows": rows,
        "audio": random.normal(0, 0.3, (2, CODEC_FRAMES * 3840)).astype(np.float32),
        "codes": random.integers(1024, size=(CODEC_FRAMES, 16)),
    }


def fingerprints(folder):
    """A number for each config, tensor and input. Unlike a hash, it can allow for rounding."""
    arrays = make_inputs()
    for part in ("tts", "codec"):
        config = json.loads((folder / part / "config.json").read_text())
        arrays[f"{part}/config.json"] = list(json.dumps(config, sort_keys=True).encode())
        tensors = load_file(folder / part / "model.safetensors")
        arrays |= {f"{part}/{name}": tensor for name, tensor in tensors.items()}
    flat = {name: np.ravel(array).astype(np.float64) for name, array in sorted(arrays.items())}
    return {name: values @ np.cos(np.arange(len(values))) for name, values in flat.items()}


def changed_since(recorded, folder):
    """The names of the configs, tensors and inputs that are not the recorded ones."""
    then = dict(zip(recorded["names"].tolist(), recorded["fingerprints"], strict=True))
    now = fingerprints(folder)
    return sorted(
        name
        for name in then | now
        if not abs(then.get(name, np.nan) - now.get(name, np.nan)) < 1e-4
    )
