"""Opens a bundle of ours, and says why the published one cannot be opened."""

from collections.abc import Collection
from functools import partial
from typing import Any, NoReturn

import mlprogram
from bundle_spec import BundleError, ComputeUnitsChoice, Session, locate
from bundle_spec.spec import MANIFEST
from coreml_model_kit.llm_names import FULL, SLIDING, Prefill
from coreml_model_kit.runtime import Decoder, Host, read_checked_json
from gemma_ru_coreml import contract
from mlprogram.types import StrPath


def open_bundle(
    bundle: StrPath, engine: mlprogram.Engine, compute_units: ComputeUnitsChoice
) -> Session:
    root = locate(bundle, undeclared=_refuse)
    if not (root / MANIFEST).exists():
        _refuse(root, [path.name for path in root.iterdir()])
    return Session(root, engine=engine, compute_units=compute_units, check_hashes=True)


def read_config(session: Session) -> dict[str, Any]:
    """`model_config.json`, if it is as its schema says."""
    # The published bundle is not ours even after `coreml-bundle init` has described it.
    if contract.NAME not in session.manifest.get("tools", {}):
        _refuse(session.path, session.manifest["files"])
    return session.read(contract.CONFIG, partial(read_checked_json, schema=contract.CONFIG_SCHEMA))


def open_decoder(session: Session, prefill: Prefill = "auto", **options: Any) -> Decoder:
    """`options` are the decoder's own."""
    config = read_config(session)
    windows = {FULL.mask: None, SLIDING.mask: config["sliding_window"]}
    return Decoder(session, Host.of(config, windows), prefill, **options)


def _refuse(where: object, files: Collection[str]) -> NoReturn:
    if any(path == contract.CONFIG or path.startswith("decode_dec1_") for path in files):
        raise BundleError(
            f"{where}: this has the layout of gramota-gemma4-e2b-ru, but {contract.NAME} did not "
            "build it. That bundle's tensor names, cache layout and prompt are not published, and "
            f"a wrong guess would give wrong text with no error. Run `{contract.NAME} build`."
        )
    raise BundleError(f"{where}: expected a bundle from `{contract.NAME} build`.")
