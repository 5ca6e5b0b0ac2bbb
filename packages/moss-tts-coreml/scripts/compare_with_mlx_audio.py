"""Holds the torch reference that `verify` uses to mlx-audio, an independent port.

It needs `mlx-audio==0.6.2`, with `mlx[cpu]` on Linux, and no data: the checkpoints are stand-ins,
unless --checkpoint and --codec name folders. It exits 1 on any difference.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx_audio.codec.models.moss_audio_tokenizer import MossAudioTokenizer
from mlx_audio.tts.models.moss_tts_nano import Model
from mlx_audio.tts.models.moss_tts_nano.text import load_tokenizer

from bundle_spec.metrics import max_error
from moss_tts_coreml import reference, stand_in
from moss_tts_coreml.contract import Token
from moss_tts_coreml.reference.codec import Codec
from moss_tts_coreml.reference.speech import SpeechModel

TOLERANCE = 5e-5
TEXT = "The weather is nice today. 你好！"
FRAMES = 12  # the stand-in's longest window is 5
GREEDY_FRAMES = 4

Result = tuple[str, float]
"""What was compared, and the greatest difference."""


def compare_codec(ours: Codec, folder: Path) -> Iterator[Result]:
    theirs, config = MossAudioTokenizer.from_pretrained(folder), ours.config
    shape = (FRAMES * config.samples_per_frame, config.channels)
    audio = np.random.default_rng(0).normal(0, 0.3, shape).astype(np.float32)
    codes, _ = ours.encode(audio)
    yield "codes", max_error(codes, theirs.encode_audio(audio, sample_rate=config.sample_rate))
    expected = np.array(theirs.decode_audio_codes(codes))
    yield "audio, over its peak", max_error(ours.decode(codes), expected) / np.abs(expected).max()


def compare_speech(ours: SpeechModel, folder: Path) -> Iterator[Result]:
    theirs = Model(json.loads((folder / "config.json").read_text()))
    weights = {name: mx.array(tensor.numpy()) for name, tensor in ours.weights.items()}
    theirs.load_weights(list(theirs.sanitize(weights).items()), strict=True)
    voice = np.random.default_rng(1).integers(ours.config.codebook_size, size=(5, ours.config.n_vq))

    for mode, codes in (("continuation", None), ("voice_clone", voice)):
        rows = ours.prompt(TEXT, codes)
        prompt, _ = theirs.build_inference_input_ids(
            text=TEXT,
            tokenizer=load_tokenizer(folder),
            mode=mode,
            prompt_audio_codes=None if codes is None else mx.array(codes),
        )
        yield f"{mode}: prompt", max_error(rows, prompt[0])
        hidden = theirs.transformer(inputs_embeds=theirs._build_inputs_embeds(prompt))[0]
        yield f"{mode}: hidden", max_error(ours.hidden(rows), hidden)

        (frames,) = theirs.generate_audio_token_ids(
            prompt_input_ids=prompt,
            max_new_frames=GREEDY_FRAMES,
            do_sample=False,
            audio_repetition_penalty=1.0,
        ).tolist()
        generated = [[Token.AUDIO_ASSISTANT_SLOT, *frame] for frame in frames]
        states = ours.hidden(np.array([*rows, *generated]))[len(rows) - 1 : -1]
        logits = [ours.frame_logits(*pair) for pair in zip(states, frames, strict=True)]
        yield f"{mode}: greedy frames", max_error([a.argmax(-1) for _, a in logits], frames)

        inputs = [hidden[-1], theirs.transformer.wte.weight[Token.AUDIO_ASSISTANT_SLOT.value]]
        inputs += [t.weight[c] for t, c in zip(theirs.audio_embeddings, frames[0], strict=True)]
        y = theirs.local_transformer(inputs_embeds=mx.stack(inputs[:-1])[None])[0]
        text = np.array(theirs._text_lm_head(y[0]))[[Token.AUDIO_ASSISTANT_SLOT, Token.AUDIO_END]]
        audio = mx.stack([theirs._audio_lm_head(y[1 + c], c) for c in range(ours.config.n_vq)])
        yield f"{mode}: text logits", max_error(logits[0][0], text)
        yield f"{mode}: audio logits", max_error(logits[0][1], audio)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--codec", type=Path)
    arguments = parser.parse_args()
    mx.set_default_device(mx.cpu)
    with tempfile.TemporaryDirectory() as scratch:
        stand_in.write_checkpoint(Path(scratch, "tts"))
        stand_in.write_codec(Path(scratch, "codec"))
        speech_folder = arguments.checkpoint or Path(scratch, "tts")
        codec_folder = arguments.codec or Path(scratch, "codec")
        speech, codec = reference.load(speech_folder, codec_folder)
        results = [*compare_codec(codec, codec_folder), *compare_speech(speech, speech_folder)]
    for name, difference in results:
        print(f"{name:30} {difference:8.1e}  {'ok' if difference <= TOLERANCE else 'FAILED'}")
    sys.exit(not all(difference <= TOLERANCE for _, difference in results))


if __name__ == "__main__":
    main()
