"""Checks that `mlx_audio.npz` is what mlx-audio gives today, or with --record writes it again.

mlx-audio (https://github.com/Blaizzy/mlx-audio) is an independent port of both MOSS models. It
reads the checkpoints itself, so neither our loader nor our reference shapes the recorded outputs.
"""

import argparse
import json
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx
import moss_recording as case
import numpy as np
from mlx_audio.codec.models.moss_audio_tokenizer import MossAudioTokenizer
from mlx_audio.tts.models.moss_tts_nano import Model

from moss_tts_coreml import reference
from moss_tts_coreml.verify import NEAR_TIE

LOCAL_FRAMES = 2  # the second shows that the first is discarded


def run_codec(folder, audio, codes):
    codec = MossAudioTokenizer.from_pretrained(folder)
    return {
        "codes": np.array(codec.encode_audio(audio.T, sample_rate=48000)),
        "audio": np.array(codec.decode_audio_codes(codes)).T.reshape(2, -1, 3840)[case.KEPT],
    }


def run_speech(folder, rows):
    model = Model(json.loads((folder / "config.json").read_text()))
    weights = model.sanitize(mx.load(str(folder / "model.safetensors")))
    model.load_weights([(name, w.astype(mx.float32)) for name, w in weights.items()], strict=True)
    choices = [model.config.audio_assistant_slot_token_id, model.config.audio_end_token_id]

    def hidden(rows):
        return model.transformer(inputs_embeds=model._build_inputs_embeds(mx.array(rows)[None]))[0]

    def logits(state, frame):
        inputs = [state, model.transformer.wte.weight[choices[0]]]
        inputs += [t.weight[c] for t, c in zip(model.audio_embeddings, frame, strict=True)]
        y = model.local_transformer(inputs_embeds=mx.stack(inputs[:-1])[None])[0]
        audio = [model._audio_lm_head(y[1 + c], c) for c in range(len(frame))]
        return np.array(model._text_lm_head(y[0]))[choices], np.array(mx.stack(audio))

    prompt = rows[: case.PROMPT_ROWS].tolist()
    (frames,) = model.generate_audio_token_ids(
        prompt_input_ids=mx.array(prompt)[None],
        max_new_frames=LOCAL_FRAMES,
        do_sample=False,
        audio_repetition_penalty=1.0,
    ).tolist()
    if len(frames) < LOCAL_FRAMES:
        sys.exit("The speech ends too soon. Choose another SEED.")
    states = hidden(prompt + [[choices[0], *frame] for frame in frames])[len(prompt) - 1 : -1]
    text, audio = map(np.array, zip(*map(logits, states, frames), strict=True))
    # mlx-audio's loop keeps its logits to itself. This shows that `logits` takes the same steps.
    np.testing.assert_array_equal(audio.argmax(-1), frames)
    return {
        "hidden": np.array(hidden(rows))[case.CALL_ENDS - 1],
        "frame_hidden": np.array(states),
        "frames": np.array(frames),
        "text_logits": text,
        "audio_logits": audio[case.KEPT],
    }


def record(folder, outputs):
    _, codec = reference.load(folder / "tts", folder / "codec")
    _, margins = codec.encode(case.make_inputs()["audio"].T)
    if margins.min() < NEAR_TIE:
        sys.exit("A code is a near tie, which rounding could flip. Choose another SEED.")
    about = (
        f"Outputs of mlx-audio {version('mlx-audio')} (mlx {version('mlx')}, CPU, float32) for the "
        f"random checkpoints and inputs of moss_recording.py. Made by `{case.RECORD_AGAIN}`."
    )
    names, numbers = zip(*case.fingerprints(folder).items(), strict=True)
    np.savez_compressed(case.RECORDING, about=about, names=names, fingerprints=numbers, **outputs)


def check(folder, outputs):
    recorded = np.load(case.RECORDING)
    if changed := case.changed_since(recorded, folder):
        sys.exit(f"{changed[0]} has changed since the recording. Run `{case.RECORD_AGAIN}`.")
    for name, array in outputs.items():
        np.testing.assert_allclose(array, recorded[name], rtol=0, atol=5e-5, err_msg=name)
    print(f"{case.RECORDING.name} is what mlx-audio {version('mlx-audio')} gives.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", action="store_true")
    finish = record if parser.parse_args().record else check
    mx.set_default_device(mx.cpu)
    with tempfile.TemporaryDirectory() as scratch:
        case.write_checkpoints(folder := Path(scratch))
        inputs = case.make_inputs()
        outputs = run_codec(folder / "codec", inputs["audio"], inputs["codes"])
        finish(folder, outputs | run_speech(folder / "tts", inputs["rows"]))


if __name__ == "__main__":
    main()
