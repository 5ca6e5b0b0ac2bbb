"""What the bundle says about itself: the app's config, its sizes, the notes and the licence."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

from bundle_spec import Draft
from bundle_spec.spec import License, Place, each_feature
from coreml_model_kit.checkpoint import Checkpoint
from coreml_model_kit.converter import NOTICE, carry_license, write_notice
from zenz_coreml import contract
from zenz_coreml.contract import Shapes, Variant
from zenz_coreml.converter.tokenizer import Vocabulary

_GOLDEN_PROMPT = "\uee02私の名前は\uee00ミワ\uee01"
_CREDIT = (
    "zenz by Keita Miwa, based on ku-nlp/gpt2-small-japanese-char. Weights and tokenizer are "
    "licensed under CC BY-SA 4.0: https://creativecommons.org/licenses/by-sa/4.0/"
)
_MASK_RULES = {
    "range": "If attention_mask is wider than input_ids, the call starts at sum(attention_mask) "
    "minus the number of ids. Otherwise it starts at pastLen, where the last call ended.",
    "fixed": "Each call takes one token, whose position is sum(attention_mask) - 1.",
}
_NOTES = """\
# The stateful contract

| Tensor | Kind | dtype | Shape |
|---|---|---|---|
{table}

Load the model with `.cpuAndGPU`. Make one state for each text field, and reuse it.

## Where a call starts

{rule}

To **rewind**, send a mask whose ones count the tokens that you keep plus those that you send.
Nothing needs clearing: a token sees only the positions up to its own. Never start past the end
of what the state holds.

Row i of `logits` predicts the token after id i. Prompt and output together must not pass
{context} tokens. The model does not check this, so the caller must.

## Tokens

Add no start token. Stop on id {end_id}, whatever upstream's configs declare, and at any of
U+EE00 to U+EE0F. A character can take several ids, so join the bytes before you decode them.

To test your tokenizer: `{golden}` must give {golden_ids}.
"""


@dataclass(frozen=True, kw_only=True)
class Contents:
    """What was built."""

    variants: Sequence[Variant]
    vocabulary: Vocabulary
    vocab_size: int
    context: int
    shapes: Shapes


def write_app_files(draft: Draft, checkpoint: Checkpoint, contents: Contents) -> None:
    _write_config(draft, contents)
    _write_license(draft, checkpoint, contents.vocabulary)
    if stateful := [variant for variant in contents.variants if variant.role == "stateful"]:
        _write_notes(draft, stateful[0].name, contents)
    shared = [contract.CONFIG, contract.TOKENIZER_FOLDER, NOTICE]
    draft.manifest["variants"] = {
        variant.name: {"description": variant.advice, "paths": [variant.path, *shared]}
        for variant in contents.variants
    }
    _declare_sizes(draft, contents)


def _write_config(draft: Draft, contents: Contents) -> None:
    vocabulary, context, shapes = contents.vocabulary, contents.context, contents.shapes
    artifacts: dict[str, Any] = {}
    for variant in contents.variants:
        artifacts[variant.name] = {
            "path": variant.path,
            "compute_units": variant.compute_units,
            "advice": variant.advice,
        }
        if variant.role == "stateful":
            artifacts[variant.name] |= {
                "shapes": shapes,
                "mask_length": contract.mask_length(context, shapes),
                "mask_rule": _MASK_RULES[shapes],
            }
    document = {
        "model": draft.manifest["sources"]["checkpoint"]["location"],
        "context_length": context,
        "vocab_size": contents.vocab_size,
        "end_token_id": vocabulary.end_id,
        "tokenizer": contract.TOKENIZER_FOLDER,
        "artifacts": artifacts,
        "golden": {"text": _GOLDEN_PROMPT, "ids": vocabulary.tokenizer.encode(_GOLDEN_PROMPT).ids},
    }
    schema = resources.files("zenz_coreml") / "schemas/hf_manifest.schema.json"
    draft.write_json(contract.CONFIG, document, schema=schema)


def _write_notes(draft: Draft, graph: str, contents: Contents) -> None:
    """The tensors come from the saved package `graph`, so the notes cannot drift from it."""
    rows = []
    for kind, name, feature in each_feature(draft.manifest["graphs"][graph]["functions"]["main"]):
        ranges = feature.get("ranges", [])
        axes = [str(low) if low == high else f"{low}..{high}" for low, high in ranges]
        shape = ", ".join(axes or map(str, feature.get("shape", ["1", "ids", "vocabulary"])))
        rows.append(f"| `{name}` | {kind.removesuffix('s')} | {feature['dtype']} | [{shape}] |")
    notes = _NOTES.format(
        table="\n".join(rows),
        rule=_MASK_RULES[contents.shapes],
        context=contents.context,
        end_id=contents.vocabulary.end_id,
        golden=re.sub("[\uee00-\uee0f]", lambda m: f"\\u{{{ord(m[0]):X}}}", _GOLDEN_PROMPT),
        golden_ids=contents.vocabulary.tokenizer.encode(_GOLDEN_PROMPT).ids,
    )
    draft.write_text(contract.NOTES, notes)


def _write_license(draft: Draft, checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
    """A checkpoint with zenz's tokenizer is zenz or a fine-tune of it, and has its licence."""
    changes = "with the weights rounded to fp16 or palettized"
    if (vocabulary.tokenizer.get_vocab_size(), vocabulary.end_id) == (6000, 3):
        write_notice(draft, _CREDIT, changes)  # its licence takes a link in place of the text
        draft.manifest["licenses"] = [License(id="CC-BY-SA-4.0", files=[NOTICE], credit=_CREDIT)]
    else:
        carry_license(draft, checkpoint.folder, changes)


def _declare_sizes(draft: Draft, contents: Contents) -> None:
    """Each size, and the places that `validate` must find it in."""
    vocabulary, context, shapes = contents.vocabulary, contents.context, contents.shapes
    contexts = [Place(file=contract.CONFIG, pointer="/context_length")]
    masks = []
    for variant in contents.variants:
        graph = variant.name
        if variant.role == "stateless" or shapes == "range":
            contexts.append(Place(graph=graph, tensor=contract.INPUT_IDS, axis=1))
        if variant.role == "stateful":
            caches = (contract.KEY_CACHE, contract.VALUE_CACHE)
            contexts += [Place(graph=graph, tensor=cache, axis=3) for cache in caches]
            masks.append(Place(graph=graph, tensor=contract.ATTENTION_MASK, axis=1))
            masks.append(Place(file=contract.CONFIG, pointer=f"/artifacts/{graph}/mask_length"))
    draft.add_dimension("context", context, *contexts)
    if masks:
        draft.add_dimension("mask_length", contract.mask_length(context, shapes), *masks)

    sizes = [Place(file=contract.CONFIG, pointer="/vocab_size")]
    if vocabulary.tokenizer.get_vocab_size() == contents.vocab_size:  # a table may have spare rows
        sizes.append(Place(tokenizer=contract.TOKENIZER))
    draft.add_dimension("vocabulary", contents.vocab_size, *sizes)
