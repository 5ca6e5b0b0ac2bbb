"""What the model card says of OmniVoice, and which files an app needs."""

from bundle_spec import Draft
from omnivoice_coreml import contract
from omnivoice_coreml.converter.app_files import Contents

_COMMANDS = """\
omnivoice-coreml speak . "The ferry has left." --instruct "female, british accent" -o ferry.wav"""
_PYTHON = """\
from omnivoice_coreml import Pipeline

audio, codes, report = Pipeline(".").synthesize("Bom dia.", language="pt")"""


def describe_for_card(draft: Draft, contents: Contents) -> None:
    """Call it once the graphs are compiled. The voices join the variant through their index."""
    rate = contents.codec.sample_rate
    longest = max(each.target for each in contents.buckets) * contents.codec.samples_per_frame
    draft.add_app_variant(
        "The compiled models, their config, the tokenizer and any voices.",
        contract.CONFIG,
        contract.TOKENIZER,
        compiled=True,
    )
    draft.manifest["card"] = {
        "task": "text-to-speech",
        "tags": ["voice-cloning", "voice-design"],
        "languages": ["multilingual"],
        "notes": [
            "It reads text aloud in a voice that is cloned from a recording, or made from a "
            "description. Clone only voices that you have permission to use."
        ],
        "facts": {
            "Audio": f"{rate:,} Hz mono",
            "Length": f"Up to {longest / rate:.1f} s at a time. Longer text is spoken in parts.",
        },
        "variant": "app",
        "examples": [
            {
                "text": f"With {contract.NAME} installed from its source, on a Mac or on Linux:",
                "language": "sh",
                "code": _COMMANDS,
            },
            {"text": "Or from Python:", "language": "python", "code": _PYTHON},
        ],
        "subjects": {
            contract.STEP: "The choice of audio codes",
            contract.DECODER: "Codes, turned into sound",
            "tokenizer": "The tokenizer",
        },
    }
