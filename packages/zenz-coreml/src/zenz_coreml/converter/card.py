"""What the model card says of zenz."""

from bundle_spec import Draft
from zenz_coreml.contract import NAME, VARIANTS

_COMMANDS = """\
zenz-coreml convert . にほんご
zenz-coreml convert . はし --left-context ご飯を食べる --n-best 3"""
_PYTHON = """\
from zenz_coreml import Pipeline

print(Pipeline(".").convert("にほんご").text)"""


def describe_for_card(draft: Draft) -> None:
    manifest = draft.manifest
    manifest["description"] = (
        "zenz for Japanese keyboards on iPhone and Mac. It turns a reading, typed in kana, into "
        "ordinary text with kanji. The text before the cursor tells it 箸 (chopsticks) from 橋 "
        "(bridge)."
    )
    manifest["card"] = {
        "task": "text-generation",
        "tags": ["kana-kanji-conversion", "input-method", "gpt2"],
        "languages": ["ja"],
        "facts": {
            "Context": f"{manifest['dimensions']['context']['value']:,} tokens",
            "Choice of variant": (
                "A stateful one keeps its cache between keystrokes. The advice on phones below "
                "comes from another export of zenz, and was not measured on these files."
            ),
        },
        "variant": next(name for name in VARIANTS if name in manifest["variants"]),
        "examples": [
            {
                "text": f"With {NAME} installed from its source, on a Mac or on Linux:",
                "language": "sh",
                "code": _COMMANDS,
            },
            {"text": "Or from Python:", "language": "python", "code": _PYTHON},
        ],
        "subjects": {
            **{name: f"The next token, by {name}" for name in manifest["variants"]},
            "tokenizer": "The tokenizer",
        },
    }
