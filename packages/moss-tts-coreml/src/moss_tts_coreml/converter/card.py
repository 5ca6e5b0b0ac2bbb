"""What the model card says of MOSS-TTS-Nano, and which files an app needs."""

from bundle_spec import Draft
from moss_tts_coreml import contract

_COMMANDS = """\
pip install -r requirements-runtime.txt
python run_coreml.py "Hello from Core ML." --output hello.wav
python run_coreml.py "The same voice again." --reference hello.wav --output cloned.wav"""
_PYTHON = """\
from moss_tts_coreml import Pipeline

for chunk in Pipeline(".").stream("Hello from Core ML."):
    print(chunk.audio.shape)  # each frame, as soon as it is made"""
_SUBJECTS = {
    f"{contract.GLOBAL_DECODER} {contract.HIDDEN}": "The speech model, over a whole context",
    f"{contract.LOCAL_DECODER} {contract.TEXT_LOGITS}": "The choice to go on or to stop",
    f"{contract.LOCAL_DECODER} {contract.AUDIO_LOGITS}": "The choice of audio codes",
    f"{contract.CODEC_ENCODER} {contract.CODES}": "A recording, turned into codes",
    f"{contract.CODEC_DECODER} {contract.AUDIO}": "Codes, turned into sound",
    "prompt": "The tokenizer and the prompt",
}


def describe_for_card(draft: Draft) -> None:
    """Call it once the graphs are compiled."""
    manifest = draft.manifest
    sizes = {name: dimension["value"] for name, dimension in manifest["dimensions"].items()}
    frame = sizes["samples_per_frame"] / sizes["sample_rate"]
    channels = "stereo" if sizes["channels"] == 2 else "mono"
    draft.add_app_variant(
        "The compiled models, their config and the tokenizer.",
        contract.CONFIG,
        contract.TOKENIZER,
        contract.SWIFT_TOKENIZER,
        compiled=True,
    )
    manifest["description"] = (
        "MOSS-TTS-Nano reads text aloud on iPhone and Mac. It streams the speech as it is made, "
        "and can clone a voice from a recording, with no transcript."
    )
    manifest["card"] = {
        "task": "text-to-speech",
        "tags": ["voice-cloning", "streaming"],
        "languages": ["en", "zh"],
        "notes": ["Clone only voices that you have permission to use."],
        "facts": {
            "Audio": f"{sizes['sample_rate']:,} Hz {channels}, in frames of {frame * 1000:g} ms",
            "Context": f"{sizes['context_length']:,} tokens of text and frames of audio, together",
        },
        "examples": [
            {
                "text": "Its runtime comes with it, for Python 3.11 to 3.13 on a Mac or on Linux:",
                "language": "sh",
                "code": _COMMANDS,
            },
            {"text": "Or from Python:", "language": "python", "code": _PYTHON},
        ],
        "subjects": {**_SUBJECTS},
    }
