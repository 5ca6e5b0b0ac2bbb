"""Opens a bundle of ours."""

from functools import partial
from pathlib import Path
from typing import Any

from bundle_spec import BundleError, Session
from coreml_model_kit.llm_names import Prefill
from coreml_model_kit.runtime import TEMPLATES, Decoder, Host, Vocabulary, read_checked_json
from llm_coreml import contract
from llm_coreml.runtime.anemll import AnemllHost


def read_config(session: Session) -> dict[str, Any]:
    if contract.NAME not in session.manifest.get("tools", {}):
        raise BundleError(f"{session.path}: expected a bundle from `{contract.NAME} build`.")
    return session.read(contract.CONFIG, partial(read_checked_json, schema=contract.CONFIG_SCHEMA))


def open_decoder(session: Session, prefill: Prefill = "auto", **options: Any) -> Decoder:
    """`options` are the decoder's own."""
    config = read_config(session)
    kind = AnemllHost if config.get("layout") == "anemll" else Host
    return Decoder(session, kind.of(config, config["windows"]), prefill, **options)


def read_vocabulary(session: Session) -> Vocabulary:
    if (folder := read_config(session)["tokenizer"]) != ".":
        return session.read(folder, Vocabulary)
    vocabulary = session.read("tokenizer.json", lambda path: Vocabulary(path.parent))
    for name in ("tokenizer_config.json", *(TEMPLATES[each] for each in vocabulary.templates)):
        session.read(name, Path.stat)  # so that these too are known to be of this build
    return vocabulary
