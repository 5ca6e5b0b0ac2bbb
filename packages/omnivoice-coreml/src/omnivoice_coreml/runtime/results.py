"""What the pipeline returns. The other speech model returns the same."""

from coreml_model_kit.runtime import Chunk as Chunk, Report as Report, Speech as Speech
