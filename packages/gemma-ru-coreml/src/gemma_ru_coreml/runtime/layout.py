"""Opens a bundle of ours, and says why the published one cannot be opened."""

import json
from importlib import resources
from pathlib import Path
from typing import Any, NoReturn

import mlprogram
from bundle_spec import BundleError, Draft, Session
from bundle_spec.schema import violations
from bundle_spec.session import ComputeUnitsChoice
from coreml_model_kit.sources import Location
from gemma_ru_coreml import contract


def open_bundle(
    bundle: Location, engine: mlprogram.Engine, compute_units: ComputeUnitsChoice
) -> Session:
    def without_manifest(draft: Draft) -> None:
        _refuse(draft.folder)

    return Session(bundle, engine=engine, compute_units=compute_units, layout=without_manifest)


def read_config(session: Session) -> dict[str, Any]:
    """`model_config.json`, if it is as its schema says."""
    # The published bundle is not ours even after `coreml-bundle init` has described it.
    if contract.NAME not in session.manifest.get("tools", {}):
        _refuse(session.path)
    config = session.read_json(contract.CONFIG)
    schema = resources.files("gemma_ru_coreml") / contract.CONFIG_SCHEMA
    for fault in violations(config, json.loads(schema.read_bytes())):
        raise BundleError(f"{session.file(contract.CONFIG)}#{fault.pointer}: {fault.message}.")
    return config


def _refuse(folder: Path) -> NoReturn:
    if (folder / contract.CONFIG).is_file() or any(folder.glob("decode_dec1_*")):
        raise BundleError(
            f"{folder}: this has the layout of gramota-gemma4-e2b-ru, but {contract.NAME} did not "
            "build it. That bundle's tensor names, cache layout and prompt are not published, and "
            f"a wrong guess would give wrong text with no error. Run `{contract.NAME} build`."
        )
    raise BundleError(f"{folder}: expected a bundle from `{contract.NAME} build`.")
