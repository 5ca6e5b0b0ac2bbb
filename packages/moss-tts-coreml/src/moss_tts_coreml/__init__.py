"""MOSS-TTS-Nano, streaming 48 kHz speech with voice cloning, as a Core ML bundle."""

from mlprogram.lazy import export_lazily

TYPE_CHECKING = False
if TYPE_CHECKING:
    from coreml_model_kit.runtime.speech import Chunk, Report, Speech
    from moss_tts_coreml.build import build
    from moss_tts_coreml.runtime.generation import LimitError
    from moss_tts_coreml.runtime.pipeline import Pipeline
    from moss_tts_coreml.verify import verify

__all__ = ["Chunk", "LimitError", "Pipeline", "Report", "Speech", "build", "verify"]

export_lazily(
    __name__,
    {
        "coreml_model_kit.runtime.speech": ["Chunk", "Report", "Speech"],
        ".build": ["build"],
        ".runtime.generation": ["LimitError"],
        ".runtime.pipeline": ["Pipeline"],
        ".verify": ["verify"],
    },
)
