"""Gemma 4 as a Russian proofreader for the Neural Engine, as a Core ML bundle."""

from mlprogram.lazy import export_lazily

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gemma_ru_coreml.build import build
    from gemma_ru_coreml.runtime.edits import Edit
    from gemma_ru_coreml.runtime.generation import Reply
    from gemma_ru_coreml.runtime.pipeline import Pipeline
    from gemma_ru_coreml.runtime.prompt import Message
    from gemma_ru_coreml.runtime.proofreader import Proofreading
    from gemma_ru_coreml.verify import verify

__all__ = ["Edit", "Message", "Pipeline", "Proofreading", "Reply", "build", "verify"]

export_lazily(
    __name__,
    {
        ".build": ["build"],
        ".runtime.edits": ["Edit"],
        ".runtime.generation": ["Reply"],
        ".runtime.pipeline": ["Pipeline"],
        ".runtime.prompt": ["Message"],
        ".runtime.proofreader": ["Proofreading"],
        ".verify": ["verify"],
    },
)
