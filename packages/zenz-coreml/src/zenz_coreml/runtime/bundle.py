"""Opens a bundle of ours, or the published one, which has no `bundle.json`."""

import mlprogram
from bundle_spec import BundleError, ComputeUnitsChoice, Draft, Session
from mlprogram.types import StrPath
from zenz_coreml.contract import VARIANTS


def open_bundle(
    bundle: StrPath, engine: mlprogram.Engine, compute_units: ComputeUnitsChoice
) -> Session:
    return Session(
        bundle, engine=engine, compute_units=compute_units, layout=_published, check_hashes=True
    )


def variants_in(session: Session) -> list[str]:
    """The variants on disk, the preferred one first."""
    names = [name for name in VARIANTS if session.has_graph(name)]
    if not names:
        example = next(iter(VARIANTS.values())).path
        raise BundleError(f"{session.path}: expected a zenz bundle, with a package like {example}.")
    return names


def _published(draft: Draft) -> None:
    for name, variant in VARIANTS.items():
        if (draft.folder / variant.path).is_dir():
            draft.add_graph(
                name, variant.path, role=variant.role, compute_units=variant.compute_units
            )
