"""Opens a bundle of ours."""

from functools import partial
from typing import Any

from bundle_spec import BundleError, Session
from coreml_model_kit.llm_names import Prefill
from coreml_model_kit.runtime import Decoder, Host, read_checked_json
from llm_coreml import contract


def read_config(session: Session) -> dict[str, Any]:
    if contract.NAME not in session.manifest.get("tools", {}):
        raise BundleError(f"{session.path}: expected a bundle from `{contract.NAME} build`.")
    return session.read(contract.CONFIG, partial(read_checked_json, schema=contract.CONFIG_SCHEMA))


def open_decoder(session: Session, prefill: Prefill = "auto", **options: Any) -> Decoder:
    """`options` are the decoder's own."""
    config = read_config(session)
    return Decoder(session, Host.of(config, config["windows"]), prefill, **options)
