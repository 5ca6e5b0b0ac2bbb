"""What ANEMLL's runtime and app read beside the compiled models."""

from pathlib import PurePosixPath
from typing import Any

import yaml

from bundle_spec import Draft
from bundle_spec.spec import JsonPlace, Place
from coreml_model_kit.converter import axes
from coreml_model_kit.llm_names import CACHE, EMBEDDING, HEAD, HIDDEN
from coreml_model_kit.runtime import TEMPLATES, Vocabulary
from llm_coreml.contract import CONFIG, CONFIG_SCHEMA, Anemll
from llm_coreml.converter import app_files
from llm_coreml.converter.anemll import AnemllLayout

_FORMAT = "0.3.4"  # the release of ANEMLL whose files these are like


def write_app_files(
    draft: Draft, common: dict[str, Any], vocabulary: Vocabulary, layout: AnemllLayout
) -> None:
    graphs = draft.manifest["graphs"]
    chunks = [name for name in graphs if name not in (EMBEDDING, HEAD)]
    config: dict[str, Any] = common | {
        "layout": "anemll",
        "tokenizer": ".",
        "context": layout.context,
        "prefill": app_files.prefill_config(layout.prefill_length),
        "logits": layout.head(common["vocab_size"]).outputs,
    }
    draft.write_json(CONFIG, config, schema=CONFIG_SCHEMA)
    draft.manifest["settings"] = [
        JsonPlace(file=CONFIG, pointer=pointer) for pointer in ("/context", "/prefill/length")
    ]
    stages = [(name, each) for name in chunks for each in (Anemll.INFER, Anemll.PREFILL)]
    spans = axes(draft, stages, [Anemll.CAUSAL_MASK], 3) + axes(draft, stages, [CACHE], 2)
    draft.add_dimension("context", layout.context, Place(file=CONFIG, pointer="/context"), *spans)
    widths = axes(draft, [*stages, (HEAD, "main")], (HIDDEN, Anemll.HIDDEN_OUT), 2)
    stated = Place(file=CONFIG, pointer="/hidden_size")
    draft.add_dimension("hidden", config["hidden_size"], stated, *widths)

    _write_tokenizer(draft, config, vocabulary)
    meta = {
        "name": draft.manifest["name"],
        "version": _FORMAT,
        "framework": "Core ML",
        "architecture": config["architecture"],
        "parameters": _parameters(draft, config, len(chunks)),
    }
    draft.write_text(Anemll.META, yaml.safe_dump({"model_info": meta}, sort_keys=False))


def offer_compiled_alone(draft: Draft, vocabulary: Vocabulary) -> None:
    """The packages are as large again, and only of use for compiling anew."""
    files = [Anemll.META, CONFIG, "config.json", "tokenizer.json", "tokenizer_config.json"]
    files += (TEMPLATES[name] for name in vocabulary.templates)
    draft.add_app_variant("What ANEMLL's runtime loads.", *files, compiled=True)


def _write_tokenizer(draft: Draft, config: dict[str, Any], vocabulary: Vocabulary) -> None:
    # The app downloads no .jinja file. And the Python client asks for a slow tokenizer, which
    # for any other class would need files that newer checkpoints do not have.
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    if template := vocabulary.templates.get("default"):
        settings["chat_template"] = template.source
    app_files.write_tokenizer(draft, vocabulary, config, **settings)
    stops = {"model_type": config["architecture"], "eos_token_id": config["stop_token_ids"]}
    draft.write_json("config.json", stops)


def _parameters(draft: Draft, config: dict[str, Any], chunks: int) -> dict[str, Any]:
    """Swift reads the paths, and Python puts the same ones together from the other keys."""

    def compiled(graph: str) -> str:
        package = PurePosixPath(draft.manifest["graphs"][graph]["formats"]["mlpackage"])
        return str(package.with_suffix(".mlmodelc"))

    parameters = {
        "context_length": config["context"],
        "batch_size": config["prefill"]["length"],
        "num_chunks": chunks,
        "split_lm_head": len(config["logits"]),
        "model_prefix": Anemll.PREFIX,
        # These only add to the files' names, which then stay the same at every width.
        **dict.fromkeys(("lut_embeddings", "lut_ffn", "lut_lmhead"), "none"),
        "embeddings": compiled(EMBEDDING),
        "ffn": compiled("chunk1"),
        "lm_head": compiled(HEAD),
    }
    if (sampling := config["sampling"])["temperature"]:
        advice = {key: sampling[key] for key in ("temperature", "top_p", "top_k")}
        parameters["recommended_sampling"] = {"do_sample": True, **advice}
    return parameters
