"""Random checkpoints in upstream's file layout. They make noise, for a few seconds a sentence."""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np

from mlprogram.types import Shape
from moss_tts_coreml import contract
from moss_tts_coreml.architecture import GAIN, CodecConfig, SpeechConfig
from moss_tts_coreml.contract import Token
from moss_tts_coreml.stand_in.configs import TOY, Scale, codec_config, speech_config

# Ids 4 to 14, as in upstream's tokenizer.
_CONTROL_PIECES = (
    "<|im_start|> <|im_end|> <|audio_start|> <|audio_end|> <|vision_pad|> <|video_pad|> "
    "<|spare_0|> <|spare_1|> <|spare_2|> <user_inst> </user_inst>"
)
_CORPUS = (
    "Hello from Core ML. The weather is nice today. A stand-in has random weights, so it makes "
    "noise, and only shows that the pipeline runs from text to audio. Quick brown foxes jump over "
    "lazy dogs, while 0 1 2 3 4 5 6 7 8 9 count along! Would you like to hear it again?"
)
_END_DISTANCE = 0.5  # between the embeddings of "end" and "continue"
_QUIET = 0.04  # keeps the noise easy on the ears


def write_checkpoint(folder: Path, scale: Scale = TOY, seed: int = 0) -> None:
    from coreml_model_kit.checkpoint import write_random_safetensors

    config = SpeechConfig.parse(_write_config(folder, speech_config(scale)), folder)
    shapes, random = config.tensor_shapes(), np.random.default_rng(seed)
    table = random.standard_normal(shapes.pop("transformer.wte.weight"), np.float32)
    table *= config.n_embd**-0.5
    bias = random.standard_normal(shapes.pop("local_transformer.ln_f.bias"), np.float32)
    bias /= np.linalg.norm(bias)
    table[Token.AUDIO_END] = table[Token.AUDIO_ASSISTANT_SLOT] - _END_DISTANCE * bias
    # The prompt's last token also favours "continue", so that speech hardly ever ends at once.
    table[Token.AUDIO_START] += 3 * np.sqrt(config.n_embd * config.n_layer) * bias
    bias *= scale.persistence / _END_DISTANCE
    given = {"transformer.wte.weight": table, "local_transformer.ln_f.bias": bias}
    write_random_safetensors(
        folder / "model.safetensors", shapes, dtype="BF16", seed=seed, given=given
    )
    (folder / contract.TOKENIZER).write_bytes(_train_tokenizer())


def write_codec(folder: Path, scale: Scale = TOY, seed: int = 0) -> None:
    from coreml_model_kit.checkpoint import default_spread, write_random_safetensors

    config = CodecConfig.parse(_write_config(folder, codec_config(scale)), folder)
    first, *_, last = (stage.name for stage in config.stages)
    gains = {f"{first}.input_proj.weight": 1 / _QUIET, f"{last}.output_proj.weight": _QUIET}

    def spread(name: str, shape: Shape) -> tuple[float, float]:
        if name.endswith((GAIN, ".scale")):
            return 0.4, 0.1
        if name.endswith("codebook.weight"):
            return 0.0, 1.0
        mean, deviation = default_spread(name, shape)
        return mean, deviation * gains.get(name, 1)

    shapes = config.tensor_shapes()
    write_random_safetensors(folder / "model.safetensors", shapes, seed=seed, spread=spread)


def _write_config(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return config


def _train_tokenizer() -> bytes:
    """It knows the prompt's words, so that a prompt is about as long as a real one."""
    import sentencepiece

    prompt = (*contract.BEFORE_REFERENCE, *contract.BEFORE_TEXT, *contract.AFTER_TEXT)
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([_CORPUS, *(part for part in prompt if isinstance(part, str))]),
        model_writer=model,
        model_type="bpe",
        vocab_size=TOY.vocab_size,
        character_coverage=1.0,
        byte_fallback=True,
        pad_id=3,
        user_defined_symbols=_CONTROL_PIECES.split(),
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()
