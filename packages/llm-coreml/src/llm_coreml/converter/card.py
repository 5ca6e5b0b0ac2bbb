"""What the model card says of a chat model, and which files an app needs."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import yaml

from bundle_spec import Draft, FileError
from bundle_spec.spec import FRONT_MATTER, HUB_MODEL, LANGUAGE
from bundle_spec.strict_json import read_json
from bundle_spec.text_files import read_text
from coreml_model_kit.llm_names import CALIBRATION_IDS, HEAD
from coreml_model_kit.runtime import Vocabulary
from llm_coreml.contract import CONFIG, NAME, TOKENIZER_FOLDER

_COMMAND = 'llm-coreml chat . "What is the capital of France?" --max-tokens 100'
_CHAT = """\
from llm_coreml import Pipeline

for piece in Pipeline(".").stream("Name three colours.", max_tokens=100):
    print(piece, end="")"""
_COMPLETION = """\
from llm_coreml import Pipeline

model = Pipeline(".")
logits = model.logits(model.encode("The capital of France is"))
print(logits[-1].argmax())  # the id of the likeliest next token"""
_ANEMLL = (
    "It is in the layout of ANEMLL's Swift runtime, which starts from meta.yaml. "
    "That is also the layout of the app ANEMLL Chat."
)


def describe_for_card(draft: Draft, vocabulary: Vocabulary, *folders: Path | None) -> None:
    """Call it last. The first of the checkpoints' `folders` that states a field decides it."""
    manifest, config = draft.manifest, read_json(draft.path(CONFIG))
    is_anemll, can_chat = config.get("layout") == "anemll", "default" in vocabulary.templates
    if is_anemll:
        contexts = [config["context"]]
    else:
        contexts = [each["length"] for each in config["contexts"]]
        tables = sorted(path.name for path in (draft.folder / "sidecars").iterdir())
        paths = (path for name in tables if (path := f"sidecars/{name}") != CALIBRATION_IDS)
        contents = "The models, their config, the tokenizer and the tables that an app looks up."
        draft.add_app_variant(contents, CONFIG, TOKENIZER_FOLDER, *paths)

    made_from = " with ".join(each["location"] for each in manifest["sources"].values())
    kind = "a chat model" if can_chat else "a language model with no chat template"
    manifest["description"] = (
        f"{made_from}, {kind}, converted to Core ML for the Neural Engine of an iPhone or a Mac."
    )
    lead = f"With {NAME} installed from its source, on a Mac or on Linux:"
    manifest["card"] = {
        "task": "text-generation",
        "tags": [config["architecture"]],
        "languages": _stated(folders, "language", LANGUAGE),
        "facts": {"Context": f"{max(contexts):,} tokens"},
        "variant": "app",
        "examples": [{"text": lead, "language": "python", "code": _COMPLETION}],
        "subjects": {
            "*": "The next token",
            HEAD: "The output layer alone",
            **dict.fromkeys(("tokenizer", "config"), "The tokenizer, template and stop tokens"),
        },
    }
    card = manifest["card"]
    is_local = not re.fullmatch(HUB_MODEL, manifest["sources"]["checkpoint"]["location"])
    if is_local and (bases := _stated(folders, "base_model", HUB_MODEL)):
        card["tuned_from"] = bases
    if can_chat:
        card["tags"].append("conversational")
        card["examples"] = [
            {"text": lead, "language": "sh", "code": _COMMAND},
            {"text": "Or from Python:", "language": "python", "code": _CHAT},
        ]
    if is_anemll:
        card["tags"].append("anemll")
        card["notes"] = [_ANEMLL]


def _stated(folders: Iterable[Path | None], field: str, accepted: str) -> list[str]:
    """Of a field in the checkpoints' own cards, the values that match what the Hub accepts."""
    for folder in filter(None, folders):
        stated = _front_matter(folder / "README.md").get(field, [])
        values = map(str, stated if isinstance(stated, list) else [stated])
        if found := [value for value in values if re.fullmatch(accepted, value, re.ASCII)]:
            return found
    return []


def _front_matter(card: Path) -> dict[str, object]:
    """A card that is unreadable has none."""
    fields = None
    with suppress(FileError, yaml.YAMLError):
        if card.is_file() and (front := FRONT_MATTER.match(read_text(card))):
            fields = yaml.load(front[1], yaml.BaseLoader)  # to which Norwegian, `no`, is not False
    return fields if isinstance(fields, dict) else {}
