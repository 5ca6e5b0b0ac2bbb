"""The contract between a folder of Core ML packages and the app that downloads it."""

from mlprogram.lazy import export_lazily

TYPE_CHECKING = False
if TYPE_CHECKING:
    from bundle_spec.compatibility import Diff, diff
    from bundle_spec.compiling import compile_bundle
    from bundle_spec.draft import Draft
    from bundle_spec.errors import BundleError
    from bundle_spec.hub.pulling import Pull, pull
    from bundle_spec.hub.pushing import Push, push
    from bundle_spec.linting import lint
    from bundle_spec.probes import Probe
    from bundle_spec.replay import replay
    from bundle_spec.session import Session
    from bundle_spec.survey import init
    from bundle_spec.validation import validate
    from bundle_spec.writer import create, edit

__all__ = [
    "BundleError",
    "Diff",
    "Draft",
    "Probe",
    "Pull",
    "Push",
    "Session",
    "compile_bundle",
    "create",
    "diff",
    "edit",
    "init",
    "lint",
    "pull",
    "push",
    "replay",
    "validate",
]

export_lazily(
    __name__,
    {
        ".compatibility": ["Diff", "diff"],
        ".compiling": ["compile_bundle"],
        ".draft": ["Draft"],
        ".errors": ["BundleError"],
        ".hub.pulling": ["Pull", "pull"],
        ".hub.pushing": ["Push", "push"],
        ".linting": ["lint"],
        ".probes": ["Probe"],
        ".replay": ["replay"],
        ".session": ["Session"],
        ".survey": ["init"],
        ".validation": ["validate"],
        ".writer": ["create", "edit"],
    },
)
