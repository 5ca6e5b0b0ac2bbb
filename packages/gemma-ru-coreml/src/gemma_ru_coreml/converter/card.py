"""What the model card says of the proofreader."""

from bundle_spec import Draft
from coreml_model_kit.llm_names import HEAD
from gemma_ru_coreml.contract import NAME

_COMMAND = 'gemma-ru-coreml proofread . "Я не знаю, заче он купил этот зонтик."'
_PYTHON = """\
from gemma_ru_coreml import Pipeline

result = Pipeline(".").proofread("Заче ты пришёл так рано?", flags=[(0, 4)])
print(result.text, result.edits)"""


def describe_for_card(draft: Draft) -> None:
    manifest = draft.manifest
    sizes = {name: dimension["value"] for name, dimension in manifest["dimensions"].items()}
    manifest["card"] = {
        "task": "text-generation",
        "tags": ["proofreading", "spelling-correction", "gemma4"],
        "languages": ["ru"],
        "notes": [
            "It corrects misspelled words, such as «заче». An app or a dictionary flags the words "
            "that may be wrong, and the model writes their sentence again. Only its changes to "
            "flagged words are kept, so the rest of a text stays as it was."
        ],
        "facts": {
            "Context": f"{sizes['context']:,} tokens",
            "Vocabulary": f"{sizes['vocabulary']:,} tokens",
        },
        "variant": "wide" if "wide" in manifest["variants"] else "prefill",
        "examples": [
            {
                "text": f"With {NAME} installed from its source, on a Mac or on Linux:",
                "language": "sh",
                "code": _COMMAND,
            },
            {"text": "Or from Python, with your own flags:", "language": "python", "code": _PYTHON},
        ],
        "subjects": {
            "*": "The next token",
            HEAD: "The output layer alone",
            "recorded ids": "A known answer",
            "tokenizer": "The pruned tokenizer",
            "config": "The start and stop tokens",
        },
    }
