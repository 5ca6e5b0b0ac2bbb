"""What every `build` does around its own files."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import bundle_spec
from bundle_spec import Draft
from bundle_spec.internal import Origin, another_bundle, compile_graphs, existing_bundle
from bundle_spec.paths import user_path
from coreml_model_kit.checkpoint.upstream import STAND_IN, Checkpoint
from coreml_model_kit.jobs.extras import tool_versions
from coreml_model_kit.scratch import sweep_scratch_folders
from mlprogram import UnsupportedError
from mlprogram.types import StrPath


@contextmanager
def new_bundle(
    out: StrPath,
    distribution: str,
    version: str | None,
    sources: Mapping[str, Checkpoint],
    *,
    name: str | None = None,
    keep: Sequence[str] = (),
) -> Iterator[Draft]:
    """A draft that already says what it is made from, and with which tools."""
    recorded = {role: checkpoint.source for role, checkpoint in sources.items()}
    origin = Origin(
        builder=distribution,
        sources=recorded,
        tools=tool_versions(distribution),
        stand_in={"location": STAND_IN} in recorded.values(),
    )
    name = name or distribution
    sweep_scratch_folders()
    with bundle_spec.create(out, name=name, version=version, keep=keep, origin=origin) as draft:
        _require_same_folders(user_path(out).resolve(), sources)
        draft.manifest["required_formats"] = ["mlpackage"]
        yield draft


def _require_same_folders(root: Path, sources: Mapping[str, Checkpoint]) -> None:
    """Refuse another checkpoint folder of the same name. Many fine-tunes are called `final`."""
    if (old := existing_bundle(root)) is None:
        return
    for role, source in old.get("sources", {}).items():
        if role in sources and sources[role].is_namesake_of(source):
            raise another_bundle(root, f"made from another folder named {source['location']}")


def require_compiled(draft: Draft) -> None:
    """For an app that loads only `.mlmodelc`: compile the graphs, with Xcode if there is one."""
    draft.manifest["required_formats"] = ["mlpackage", "mlmodelc"]
    try:
        compile_graphs(draft)
    except UnsupportedError:
        compile_graphs(draft, compiler="portable")
