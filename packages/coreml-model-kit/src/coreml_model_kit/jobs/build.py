"""What every `build` does around its own files."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import bundle_spec
from bundle_spec import Draft
from bundle_spec.internal import compile_graphs, existing_bundle, require_same_bundle, user_path
from coreml_model_kit.checkpoint.upstream import STAND_IN, Checkpoint
from coreml_model_kit.jobs.extras import tool_versions
from mlprogram import UnsupportedError
from mlprogram.types import StrPath


@contextmanager
def new_bundle(
    out: StrPath,
    distribution: str,
    version: str,
    sources: Mapping[str, Checkpoint],
    *,
    keep: Sequence[str] = (),
) -> Iterator[Draft]:
    """A draft that already says what it is made from, and with which tools."""
    with bundle_spec.create(out, name=distribution, version=version, keep=keep) as draft:
        recorded = {role: checkpoint.source for role, checkpoint in sources.items()}
        draft.manifest["stand_in"] = {"location": STAND_IN} in recorded.values()
        draft.manifest["sources"] = recorded
        draft.manifest["tools"] = tool_versions(distribution)
        draft.manifest["required_formats"] = ["mlpackage"]
        root = user_path(out).resolve()  # `create` had only the name to go by
        require_same_bundle(root, existing_bundle(root), draft.manifest)
        yield draft


def require_compiled(draft: Draft) -> None:
    """For an app that loads only `.mlmodelc`: compile the graphs, with Xcode if there is one."""
    draft.manifest["required_formats"] = ["mlpackage", "mlmodelc"]
    try:
        compile_graphs(draft)
    except UnsupportedError:
        compile_graphs(draft, compiler="portable")
