"""Opens a bundle of ours, or the published one, which is compiled and has no `bundle.json`."""

import dataclasses
import json
from collections.abc import Iterator
from importlib import resources

import mlprogram
from bundle_spec import BundleError, ComputeUnitsChoice, Draft, Session
from bundle_spec.spec import boxes, each_feature, function_of, violations
from mlprogram.types import StrPath
from moss_tts_coreml import contract
from moss_tts_coreml.contract import Sizes

_SCHEMA = resources.files("moss_tts_coreml") / "schemas/config.schema.json"

_UNITS = {name: ours for ours, name in mlprogram.COMPUTE_UNIT_NAMES.items()}


def open_bundle(
    bundle: StrPath, engine: mlprogram.Engine, compute_units: ComputeUnitsChoice
) -> Session:
    session = Session(
        bundle, engine=engine, compute_units=compute_units, layout=_published, check_hashes=True
    )
    for name in (contract.GLOBAL_DECODER, contract.LOCAL_DECODER, contract.CODEC_DECODER):
        if not session.has_graph(name):
            raise BundleError(
                f"{session.path}: expected a MOSS-TTS bundle, with {name}.mlpackage or .mlmodelc."
            )
    return session


def choose_units(
    compute_units: ComputeUnitsChoice, compute_unit: contract.ComputeUnitName | None
) -> ComputeUnitsChoice:
    """Compute units, from either spelling."""
    if compute_unit is None:
        return compute_units
    if compute_unit not in _UNITS or compute_units is not None:
        raise mlprogram.InputError(
            f"compute_unit: expected one of {', '.join(_UNITS)}, and no compute_units beside it; "
            f"found {compute_unit!r}."
        )
    return _UNITS[compute_unit]


def read_sizes(session: Session) -> Sizes:
    """Only the keys that the Swift SDK reads, since the published config's others are unknown."""
    path, config = session.file(contract.CONFIG), session.read_json(contract.CONFIG)
    if not isinstance(config, dict) or config.get("model_type") != contract.MODEL_TYPE:
        raise BundleError(f"{path}: expected model_type {contract.MODEL_TYPE}.")
    sizes = {field.name: config.get(field.name) for field in dataclasses.fields(Sizes)}
    rules = json.loads(_SCHEMA.read_bytes())["properties"]
    for key, value in sizes.items():
        for violation in violations(value, rules[key] | {"type": "integer"}):
            raise BundleError(f"{path}#/{key}: {violation.message}.")
    for key, least, most in _graph_limits(session):
        if not least <= config[key] <= most:
            raise BundleError(
                f"{path}#/{key}: expected {'at most ' if least < most else ''}{most:g}, as "
                f"{contract.GLOBAL_DECODER} has it; found {config[key]}."
            )
    return Sizes(**{key: config[key] for key in sizes})


def _graph_limits(session: Session) -> Iterator[tuple[str, float, float]]:
    """The least and most that a size can be. The published graph may have other states."""
    function = function_of(session.manifest, contract.GLOBAL_DECODER, None)
    for _, name, feature in each_feature(function) if function else ():
        shapes = boxes(feature)
        if name == contract.HIDDEN and shapes:
            yield "hidden_size", *shapes[0][-1]
        elif name == contract.INPUT_IDS and shapes:
            yield "prefill_limit", 1, max(shape[1][1] for shape in shapes)
        elif name == contract.KEY_CACHE and shapes:
            yield "context_length", 1, max(most for _, most in shapes[0])


def _published(draft: Draft) -> None:
    for name, role in contract.ROLES.items():
        for path in (f"{name}.mlmodelc", f"{name}.mlpackage"):
            if (draft.folder / path).is_dir():
                draft.add_graph(name, path, role=role, compute_units=contract.COMPUTE_UNITS)
