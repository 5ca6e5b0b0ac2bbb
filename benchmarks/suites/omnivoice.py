"""OmniVoice at the real size: seven seconds in 16 steps, in a five-second voice, to a waveform."""

import json
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.rows import Jobs, Row, Sample, Side
from benchmarks.workspace import Workspace
from coreml_model_kit.jobs.benchmark import timed

# The stand-in's tokenizer makes about a token a letter, and the real one about a token a word.
# So these have as many letters as seven and five seconds of speech have words and marks.
_TEXT, _TRANSCRIPT = "An island came into view.", "The ferry has left."
_VOICE_CODES = np.random.default_rng(0).integers(0, 1024, (8, 125))
_REQUEST: dict[str, Any] = {"language": "en", "duration": 7.0}
_RMS, _STEPS = 0.1, 16


def ours(workspace: Workspace) -> Jobs:
    from omnivoice_coreml import Pipeline

    checkpoint = workspace.random_checkpoint("omnivoice", "omnivoice-coreml")
    options = ("--checkpoint", checkpoint, "--buckets", "192")
    bundle = workspace.bundle("omnivoice", "omnivoice-coreml", *options)
    voice = bundle.with_name("voice.json")
    source = {"kind": "designed"}
    document = {"name": "voice", "text": _TRANSCRIPT, "rms": _RMS, "source": source}
    voice.write_text(json.dumps(document | {"tokens": _VOICE_CODES.tolist()}))
    pipeline = Pipeline(bundle, engine=workspace.engine)

    def synthesize(steps: int) -> None:
        (_,) = pipeline.stream(_TEXT, voice=voice, quality=steps, **_REQUEST)  # in one part

    return _jobs(synthesize)


def upstream(workspace: Workspace) -> Jobs:
    import torch
    import transformers

    from omnivoice_coreml.reference.codec import Codec
    from omnivoice_coreml.reference.torchaudio_double import import_without_torchaudio

    with warnings.catch_warnings(action="ignore"):  # pydub looks for ffmpeg
        omnivoice = import_without_torchaudio("omnivoice")
    checkpoint = workspace.random_checkpoint("omnivoice", "omnivoice-coreml")
    # `train` leaves out the step that needs accelerate, which is done here by hand.
    model = omnivoice.OmniVoice.from_pretrained(str(checkpoint), train=True).float().eval()
    model.text_tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    model.audio_tokenizer, model.sampling_rate = Codec(checkpoint).model, 24_000
    model.duration_estimator = omnivoice.utils.duration.RuleDurationEstimator()
    codes = torch.tensor(_VOICE_CODES)
    voice = omnivoice.models.omnivoice.VoiceClonePrompt(codes, _TRANSCRIPT, _RMS)
    return _jobs(
        lambda steps: model.generate(_TEXT, voice_clone_prompt=voice, num_step=steps, **_REQUEST)
    )


def _jobs(synthesize: Callable[[int], object]) -> Jobs:
    """No outputs are compared: the two draw their noise from different generators."""
    synthesize(1)
    return {"speak": lambda: Sample({"seconds": timed(lambda: synthesize(_STEPS))[1]})}


_OURS, _UPSTREAM = Side("omnivoice-coreml", ours), Side("upstream fp32", upstream)

ROWS = [
    Row(
        "omnivoice",
        "OmniVoice, 7 s of speech",
        _OURS.job("speak"),
        _UPSTREAM.job("speak"),
        0.8,
        rounds=3,
    )
]
