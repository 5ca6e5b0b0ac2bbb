"""zenz, the Japanese kana-kanji converter, as a Core ML bundle."""

from mlprogram.lazy import export_lazily

TYPE_CHECKING = False
if TYPE_CHECKING:
    from zenz_coreml.build import build
    from zenz_coreml.runtime.drafts import DraftCheck
    from zenz_coreml.runtime.pipeline import Pipeline
    from zenz_coreml.runtime.search import Conversion
    from zenz_coreml.verify import verify

__all__ = ["Conversion", "DraftCheck", "Pipeline", "build", "verify"]

export_lazily(
    __name__,
    {
        ".build": ["build"],
        ".runtime.drafts": ["DraftCheck"],
        ".runtime.pipeline": ["Pipeline"],
        ".runtime.search": ["Conversion"],
        ".verify": ["verify"],
    },
)
