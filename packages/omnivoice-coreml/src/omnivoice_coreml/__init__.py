"""OmniVoice, the masked-diffusion speech model, as a Core ML bundle."""

from mlprogram.lazy import export_lazily

TYPE_CHECKING = False
if TYPE_CHECKING:
    from coreml_model_kit.runtime.speech import Chunk, Report, Speech
    from omnivoice_coreml.build import build
    from omnivoice_coreml.runtime.pipeline import Pipeline
    from omnivoice_coreml.verify import verify

__all__ = ["Chunk", "Pipeline", "Report", "Speech", "build", "verify"]

export_lazily(
    __name__,
    {
        "coreml_model_kit.runtime.speech": ["Chunk", "Report", "Speech"],
        ".build": ["build"],
        ".runtime.pipeline": ["Pipeline"],
        ".verify": ["verify"],
    },
)
